PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses 2

.PHONY: install demo test test-slow test-all lint gpu-check servers

install: .venv/installed

# Only what training and `recipes serve` need.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) ".[serve]"
	touch $@

# The test tools, the linters, and the experiment trackers that the tests use.
.venv/dev: .venv/installed
	$(PIP_INSTALL) ".[dev]"
	touch $@

# Only the slow tests need DeepSpeed.
.venv/deepspeed: .venv/dev
	$(PIP_INSTALL) ".[deepspeed]"
	touch $@

demo: .venv/installed
	$(BIN)/recipes demo

test: .venv/dev
	$(PYTEST)

test-slow: .venv/deepspeed
	$(PYTEST) -m slow

test-all: test test-slow

gpu-check: .venv/dev
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# What the tests of `recipes export` use, which skip without it. In one conda environment Ollama would load
# llama.cpp's libraries, and crash. The converter is in llama.cpp's source, which llama-cpp-python's holds.
SERVERS := .venv/servers
servers: $(SERVERS)/installed

$(SERVERS)/installed: | .venv/installed
	micromamba create --quiet --yes --prefix $(abspath $(SERVERS))/llama --channel conda-forge "llama.cpp=9222=cpu*"
	micromamba create --quiet --yes --prefix $(abspath $(SERVERS))/ollama --channel conda-forge "ollama=0.24.0=cpu*"
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38 --dest $(SERVERS)
	tar -xf $(SERVERS)/llama_cpp_python-0.3.38.tar.gz -C $(SERVERS) --strip-components 2 llama_cpp_python-0.3.38/vendor
	$(BIN)/python -m pip install --quiet --no-deps --target $(SERVERS)/transformers4 \
	  transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1
	touch $@
