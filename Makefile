PYTHON ?= python3
VENV ?= .venv
RECIPE ?= fp8.yaml

.PHONY: demo install test test-gpu test-heavy lint wheel-check docs

# The main job: quantize and build a model, continue a prompt, and measure the engine.
demo: install
	$(VENV)/bin/llmctl build --recipe $(RECIPE)
	$(VENV)/bin/llmctl run --recipe $(RECIPE) "The capital of France is"
	$(VENV)/bin/llmctl bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "llmctl needs Python 3.11 or newer: make PYTHON=python3.12")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

test: install
	$(VENV)/bin/pytest -m 'not gpu and not heavy' --numprocesses auto --maxprocesses 4 --dist worksteal

test-gpu: install
	@$(VENV)/bin/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "PyTorch sees no GPU")'
	$(VENV)/bin/pytest -m gpu

# Too slow or too large for CI.
test-heavy: $(VENV)/.installed-heavy
	$(VENV)/bin/pytest -m heavy

$(VENV)/.installed-heavy: $(VENV)/.installed
	$(VENV)/bin/pip install --constraint constraints.txt --editable '.[dev,dev-heavy,ray]'
	touch $@

# The last two lines fail if a tool that is given a single file can't follow its imports.
lint:
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy -p llmctl
	PYTHONPATH=src $(VENV)/bin/lint-imports --no-logo
	$(VENV)/bin/mypy cli/options.py
	$(VENV)/bin/pyright cli/options.py

wheel-check: install
	.ci/check-wheel $(VENV)

# Rewrites the table of keys in docs/recipes.md from the schema.
docs:
	$(VENV)/bin/python -m llmctl.recipes.reference docs/recipes.md
