PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-all lint gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/recipes demo

# Only the tests need DeepSpeed.
.venv/deepspeed: .venv/installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[deepspeed]"
	touch $@

test: .venv/deepspeed
	$(BIN)/python -m pytest --quiet --numprocesses 2

test-all: .venv/deepspeed
	$(BIN)/python -m pytest --quiet --numprocesses 2 --all-sharded

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
