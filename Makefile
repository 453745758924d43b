# Each target sets up what it needs, in .venv and node_modules. Python 3.11 or later is required.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
# The tests spend much of their time waiting on simulated nodes, so three share each core.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(8, 3 * (os.cpu_count() or 1)))')
ALL_EXTRAS := cdk,dev,kubernetes,sim
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
export JSII_SILENCE_WARNING_END_OF_LIFE_NODE_VERSION ?= 20
# Nothing is compiled on installing, so Python must be free to cache what it does import.
unexport PYTHONDONTWRITEBYTECODE

# uv is many times faster, but does not read pip's settings; pip takes over where those matter.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt -e '.[$(1)]' \
	|| $(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e '.[$(1)]'

.PHONY: help demo test test-real lint templates bench setup constraints
.DELETE_ON_ERROR:

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /make \1: /p' Makefile

demo: $(VENV)/.sim ## Accept a simulated two-node cluster; needs no AWS account and no Node
	$(BIN)/efalaunch-sim -- efalaunch accept --type p5.48xlarge --count 2

test: $(VENV)/.dev ## Run the tests; ARGS goes to pytest
	$(BIN)/pytest -n $(WORKERS) --dist loadfile --ignore tests/real $(ARGS)

test-real: setup ## Run the tests against real programs, as root on Debian; ARGS goes to pytest
	$(BIN)/pytest -n $(WORKERS) --dist loadfile -o testpaths=tests/real $(ARGS)

lint: $(VENV)/.dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

templates: $(VENV)/.dev ## Synthesize infra/ into the packaged CloudFormation template
	$(BIN)/python -m infra.templates

bench: $(VENV)/.dev ## Run the benchmarks; ARGS goes to them
	$(BIN)/python -m benchmarks $(ARGS)

setup: $(VENV)/.dev node_modules/.bin/cdk ## Install everything for development

constraints: $(VENV)/bin/uv ## Bring constraints.txt in line with pyproject.toml; ARGS=--upgrade moves the pins
	$(BIN)/uv pip compile --quiet --all-extras --universal --python-version 3.11 --no-annotate \
		--custom-compile-command 'make constraints' -o constraints.txt $(ARGS) pyproject.toml

$(VENV)/bin/uv:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: make PYTHON=/path/to/it" >&2; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv "$(VENV)"
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv

$(VENV)/.sim: pyproject.toml constraints.txt | $(VENV)/bin/uv
	$(call install,sim)
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/bin/uv
	$(call install,$(ALL_EXTRAS))
	@touch $@ $(VENV)/.sim

node_modules/.bin/cdk: package.json
	@if command -v npm >/dev/null; then npm install --no-audit --no-fund --loglevel=error && touch $@; \
	else echo "Node is not installed, so the tests of the CDK app will be skipped." >&2; fi
