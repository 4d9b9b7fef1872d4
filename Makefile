PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run test lint test-agents

run: $(VENV)/.run
	$(BIN)/replay-service serve $(ARGS)

# Tests start the command many times. Under PYTHONDONTWRITEBYTECODE each start would compile it.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q replay_service
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pi and mini-swe-agent; with AGENTS=all also Codex, Claude Code and opencode.
test-agents: $(VENV)/.test
	.ci/install-agents $(AGENTS)
	$(if $(AGENTS),.ci/install-log-writers)
	$(BIN)/python -c 'from replay_service.pacing.pieces import load_tokenizer; load_tokenizer("openai-community/gpt2")'
	HF_HUB_OFFLINE=1 .ci/loopback-only $(BIN)/pytest -m '$(if $(AGENTS),agents or more_agents,agents)' $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@
