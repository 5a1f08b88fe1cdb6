PYTHON ?= python3
# The tested release. For another one, or for a CPU-only build: make run TORCH="torch --index-url ..."
TORCH ?= torch==2.13.0
BIN := .venv/bin
TOO_OLD := nanobatch needs Python 3.11 or later, and this is %s; name another, as in: make run PYTHON=python3.12

.PHONY: run test lint bench

run: .venv/installed
	$(BIN)/python generate.py --prompts examples/prompts.txt --max-new-tokens 64

# A process for each core, on one thread. Tests that are about threads start their own.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	.ci/compile

bench: .venv/installed-bench
	$(BIN)/python bench/table.py

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit("$(TOO_OLD)" % sys.version.split()[0] if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
