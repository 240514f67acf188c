VENV ?= .venv

.PHONY: lint

# mypy can't follow the folders' mapping into one package, so it reads a tree of links.
lint:
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	tree=$$(mktemp -d) && trap 'rm -r "$$tree"' EXIT && mkdir "$$tree/llmctl" && \
	ln -s "$(CURDIR)"/api/*.py $(foreach d,recipes runtime quant builder bench cli,"$(CURDIR)/$(d)") "$$tree/llmctl" && \
	MYPYPATH="$$tree" $(VENV)/bin/mypy -p llmctl
