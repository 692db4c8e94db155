spec_version: 1
name: repl_env
version: 0.1.0
description: A sandboxed Python REPL for Recursive Language Models
type: space
runtime: fastapi
app: rlmenv.server.app:create_repl_app  # A factory. The Dockerfile starts it with `rlmenv serve`.
port: 8000
action: REPLAction
observation: REPLObservation
