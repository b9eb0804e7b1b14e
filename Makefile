# Python 3.12 and later get a JAX that is much faster on a CPU.
PYTHON ?= $(shell for name in python3.12 python3.13 python3.14 python3; do $$name -c "import ensurepip" 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
INSTALLED := .venv/installed
QUICK := $(patsubst %,tests/scripts/test_%.py,script_text buffers dqn rainbow) tests/runtime/test_declaration.py

.PHONY: demo test quick gpu lineages lint docs

demo: $(INSTALLED)
	$(BIN)/python tools/demo.py

test: lint docs
	$(BIN)/pytest --numprocesses 2

quick: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 -m "not slow and not on_request" $(QUICK)

gpu: $(INSTALLED)
	TEST_ON_GPU=1 $(BIN)/pytest --numprocesses 4 tests/scripts/test_gpu.py tests/runtime/frame_storage/test_gpu_buffer.py
	$(BIN)/python -m benchmark.speed --scripts dqn_atari dqn_atari_jax rainbow_atari --turns 3 --seconds 1

lineages: $(INSTALLED)
	$(BIN)/python tools/lineages.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
