spec_version: 1
name: repl_env
version: 0.2.0
description: A sandboxed Python REPL for Recursive Language Models
type: space
runtime: fastapi
app: rlmenv.server.app:create_repl_app  # A factory. The Dockerfile starts it with `rlmenv serve`.
port: 8000
action: REPLAction
observation: REPLObservation
validation:
  reward:
    range: [-0.1, 1.0]  # The default rubric's, from no answer to the right one.
    floor_margin: 0.1
  resources:
    cpu: 1.0
    memory_mb: 4096  # The server, and one REPL at its default limit of 2048.
    disk_mb: 1024
    episode_timeout_s: 900.0  # 30 steps of 30 s.
  capabilities:
    verifier:
      kind: reward_channel
  types:
    tags: [code, long-context]
