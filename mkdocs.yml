# `make docs` builds the site into site/.
site_name: rlmenv
site_description: Run, serve and train Recursive Language Models
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "!^model_config$", "^_apply_", "^_reset_rubric"]
            docstring_section_style: list
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - index.md
      - concepts.md
      - migrating.md
  - Ask:
      - asking.md
      - inputs.md
      - large-inputs.md
      - models.md
      - recipes.md
      - traces.md
  - Serve:
      - environment.md
      - server.md
      - own-environment.md
      - chat.md
  - Score and train:
      - rubrics.md
      - reward-design.md
      - evaluation.md
      - training.md
  - Inside:
      - security.md
      - architecture.md
      - benchmarks.md
  - Reference:
      - reference/index.md
      - reference/installing.md
      - reference/runs.md
      - reference/repl.md
      - reference/prompts.md
      - reference/inputs.md
      - reference/cache.md
      - reference/models.md
      - reference/providers.md
      - reference/configuration.md
      - reference/traces.md
      - reference/viewer.md
      - reference/environment.md
      - reference/server.md
      - reference/playground.md
      - reference/chat.md
      - reference/sandbox.md
      - reference/rubrics.md
      - reference/metrics.md
      - reference/judges.md
      - reference/audit.md
      - reference/tasks.md
      - reference/evaluation.md
      - reference/training.md
      - reference/rollouts.md
      - reference/trl.md
      - reference/verifiers.md
      - reference/upgrading.md
  - API:
      - api/index.md
      - api/runner.md
      - api/models.md
      - api/environments.md
      - api/server.md
      - api/rubrics.md
      - api/traces.md
      - api/evaluation.md
      - api/training.md
      - api/sandbox.md
      - api/errors.md
