# Each target installs what it needs into .venv, at the versions in constraints.txt.
IS_PINNED_FOR := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))
PYTHON ?= $(firstword $(shell for each in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$each -c '$(IS_PINNED_FOR)' 2>/dev/null && echo $$each; done) python3)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-browser test-model test-versions lint docs format bench clean

demo: $(VENV)/.has-local
	@$(BIN)/python scripts/demo.py

test: $(VENV)/.has-test
	@$(BIN)/python -m compileall -q src  # Many tests start the command, and must not compile it each time.
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not real_model and not slow and not browser"

test-slow: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 --dist loadfile -m "slow and not real_model"

test-browser: $(VENV)/.has-test
	$(BIN)/python scripts/ensure_browser.py
	$(BIN)/pytest -q -m browser

test-model: $(VENV)/.has-test $(VENV)/.has-train
	$(BIN)/python scripts/ensure_llama_cpp.py
	$(BIN)/pytest -q -m real_model

# ALL_TESTS=1 runs every quick test on the oldest versions. LATEST=1 checks the newest releases, not the pinned ones.
test-versions: $(VENV)/.has-uv
	$(BIN)/python scripts/check_versions.py $(if $(ALL_TESTS),--all-tests) $(if $(LATEST),--latest)

lint: $(VENV)/.has-lint $(VENV)/.has-test $(VENV)/.has-train
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/zensical build --strict --clean

format: $(VENV)/.has-lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Every benchmark that needs no model. A missed target does not stop the others.
bench: $(VENV)/.has-bench $(VENV)/.has-test $(VENV)/.has-train
	@$(BIN)/python -m compileall -q src
	@$(BIN)/python scripts/ensure_browser.py
	@for name in startup sandbox subcalls rubrics loading large_inputs rerun tracing viewer whole_prompts server evaluation rollouts; do \
		echo; echo "== $$name"; PYTHONPATH=. $(BIN)/python benchmarks/$$name.py || missed="$$missed $$name"; \
	done; test -z "$$missed" || { echo "Missed a target, or failed:$$missed"; exit 1; }

clean:
	rm -rf $(VENV) .venv-oldest .venv-mcp-first .venv-mcp-newest .venv-verifiers

$(BIN)/python:
	@$(PYTHON) -c '$(IS_PINNED_FOR)' || { echo "The pinned packages need Python 3.11 to 3.14. Name one, as in: make PYTHON=python3.14"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-uv: constraints.txt | $(BIN)/python
	@$(BIN)/python -m pip install --quiet --constraint constraints.txt packaging uv
	@touch $@

# The sandbox cannot write bytecode, so what a cell imports must be compiled here.
$(VENV)/.has-%: pyproject.toml $(VENV)/.has-uv
	@echo "Installing rlmenv[$*] into $(VENV)"
	@$(BIN)/python scripts/run_uv.py pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable ".[$*]"
	@touch $@
.PRECIOUS: $(VENV)/.has-%
