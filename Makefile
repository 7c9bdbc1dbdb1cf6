PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: serve test test-oldest-triton lint bench-setup

# Flags go in ARGS, as in: make serve ARGS="--port 9000"
serve: .venv/has-package
	$(BIN)/antiphon serve $(ARGS)

# Most of the time goes on work for one core, such as starting servers, so two halves run at once.
test: .venv/has-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-oldest-triton: .venv/has-dev .venv/oldest-triton
	OMP_NUM_THREADS=1 PYTHONPATH=.venv/oldest-triton $(BIN)/python -m pytest tests/gpu/test_compiling.py

.venv/oldest-triton: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --target $@ "triton==3.6.*"

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-setup: .venv/has-bench

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Antiphon needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@ .venv/has-package
