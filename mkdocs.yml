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
      - installing.md
      - concepts.md
      - migrating.md
  - Ask:
      - asking.md
      - recipes.md
      - inputs.md
      - documents.md
      - files.md
      - pictures.md
      - evidence.md
      - cache.md
      - models.md
      - providers.md
      - configuration.md
      - thinking.md
      - prompts.md
      - repl.md
      - traces.md
      - viewer.md
  - Serve:
      - environment.md
      - server.md
      - playground.md
      - own-environment.md
      - spaces.md
      - chat.md
      - mcp.md
  - Score and train:
      - rubrics.md
      - metrics.md
      - judges.md
      - reward-design.md
      - audit.md
      - tasks.md
      - evaluation.md
      - training.md
      - samplers.md
      - trl.md
      - rollouts.md
      - verifiers.md
  - Inside:
      - sandbox.md
      - security.md
      - architecture.md
      - benchmarks.md
      - quality.md
  - API reference:
      - reference/index.md
      - reference/runner.md
      - reference/models.md
      - reference/environments.md
      - reference/server.md
      - reference/rubrics.md
      - reference/traces.md
      - reference/evaluation.md
      - reference/training.md
      - reference/sandbox.md
      - reference/errors.md
