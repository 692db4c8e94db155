"""Run the real `rlmenv` command."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "rlmenv"]


def clean_environment(**extra):
    """This process's environment without credentials or model settings."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI_", "ANTHROPIC_", "RLMENV_", "HF_TOKEN"))}
    return kept | extra


def rlmenv(*arguments, stdin="", cwd=None, **environment):
    command = [*COMMAND, *map(str, arguments)]
    env = clean_environment(**environment)
    return subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=cwd, env=env, timeout=110)
