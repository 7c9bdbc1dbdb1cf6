PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
TEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest
# Most of the time goes on work for one core, such as starting servers, so two halves run at once.
HALVES := -n 2 --dist loadgroup --no-loadscope-reorder

# Or each server that a test starts would compile the source again, which takes a second.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow test-oldest-triton lint bench-setup

# Flags go in ARGS, as in: make serve ARGS="--port 9000"
serve: .venv/has-package
	$(BIN)/antiphon serve $(ARGS)

test: .venv/has-dev
	$(TEST) $(HALVES) $(ARGS)

test-slow: .venv/has-dev
	$(TEST) $(HALVES) -m slow $(ARGS)

test-oldest-triton: .venv/has-dev .venv/oldest-triton
	PYTHONPATH=.venv/oldest-triton $(TEST) tests/gpu/test_compiling.py -m "" -k "not float32_fits"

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
