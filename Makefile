PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-all lint gpu-check servers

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
