PYTHON ?= python3
# The tested release. For another one, or for a CPU-only build: make run TORCH="torch --index-url ..."
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: run test lint bench

run: .venv/installed
	$(BIN)/python generate.py --prompts examples/prompts.txt --max-new-tokens 64

test: .venv/installed-dev
	$(BIN)/python -m pytest -q

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	.ci/compile

bench: .venv/installed-bench
	$(BIN)/python bench/table.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
