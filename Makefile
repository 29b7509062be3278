# Each target sets up .venv first. To pick a build of PyTorch: make demo TORCH='torch==2.16.0'
PYTHON ?= python3
TORCH ?= torch
BIN = .venv/bin

.PHONY: demo test test-slow test-gpu lint

demo: .venv/has-all
	$(BIN)/python train.py config/gqa8_shakespeare.py
	$(BIN)/python sample.py

test: .venv/has-dev
	$(BIN)/python -m pytest -n 2

test-slow: .venv/has-dev
	$(BIN)/python -m pytest -m slow

# With PyTorch already installed, as on a GPU image: make test-gpu GPU_PYTHON=python
GPU_PYTHON ?= $(BIN)/python
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/has-dev)
	@$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: make test-gpu needs a CUDA GPU')"
	NANOGQA_TEST_GPU=1 $(GPU_PYTHON) -m pytest -m gpu -n logical --maxprocesses=12 tests/test_triton.py tests/test_scoring.py tests/test_gpu*.py
	$(GPU_PYTHON) -m benchmarks.gpu $(BENCHMARK_FLAGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/has-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH) -e '.[$*]'
	touch $@
