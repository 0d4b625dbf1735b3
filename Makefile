PYTHON ?= python3
VENV ?= .venv
# The pinned stack in requirements/: gpu where the machine has an NVIDIA GPU, else cpu.
STACK ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu || echo cpu)

# Two ranks need two GPUs.
DEMO_DEVICE ?= $(shell [ "$$(nvidia-smi -L 2>/dev/null | grep -c '^GPU')" -ge 2 ] && echo auto || echo cpu)

BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet --constraint requirements/constraints.txt --requirement requirements/$(STACK).txt
# Tests run side by side, one thread each.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest
WORKERS = --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-kernels test-kills test-large test-install lint install gpu-check

demo: install
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		-m megatron_ernie train examples/tiny.yaml parallel.ep=2 run.device=$(DEMO_DEVICE)
	$(BIN)/ernie report runs/tiny --samples runs/tiny/samples

test: install $(VENV)/.dev
	$(PYTEST) $(WORKERS)

# What depends most on the versions of torch and Triton.
test-kernels: install $(VENV)/.dev
	$(PYTEST) $(WORKERS) tests/kernels tests/parallel/test_parity.py tests/training/step/test_trainer.py \
		tests/training/test_ranks.py -k "not random_layout and not low_precision and not torchrun"

# Kills the real command 50 times, and says where each kill fell.
test-kills: install $(VENV)/.dev
	$(PYTEST) tests/test_kills.py -m "" -rP --show-capture=stdout

test-large: install $(VENV)/.dev
	$(PYTEST) -m large -rP

# Installs from a wheel, the source archive and a git URL, each into a new environment, and trains there.
test-install: install $(VENV)/.dev
	$(PYTEST) -m large tests/test_install.py

lint: install $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing: $(PYTHON) needs the package's dependencies, pybind11, ninja and pytest.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels:$(PYTHONPATH)
gpu-check:
	@$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'error: torch finds no GPU.')"
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pytest -m "gpu and not large"
	$(PYTHON) -m benchmarks attention experts fused train generate --quick

install: $(VENV)/.built

$(VENV)/.$(STACK): pyproject.toml requirements/$(STACK).txt requirements/constraints.txt
	@$(PYTHON) -c "import sys; sys.exit('error: this needs Python 3.11 or newer. Name one: make PYTHON=python3.12' \
		if sys.version_info < (3, 11) else 0)"
ifeq ($(STACK),gpu)
	@driver=$$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1); \
	if [ -n "$$driver" ] && [ "$${driver%%.*}" -lt 580 ]; then \
		echo "error: the GPU stack needs CUDA 13, so a driver from 580 on, and this one is $$driver. Update it, or"; \
		echo "install a build of torch 2.11 for your CUDA version and then run: pip install ."; exit 2; \
	fi
endif
	@echo "Installing torch, which is a download of several GB the first time."
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) pybind11 ninja
	@rm -f $(VENV)/.cpu $(VENV)/.gpu && touch $@

$(VENV)/.built: $(VENV)/.$(STACK) setup.py $(wildcard csrc/*/*)
	@echo "Building the C++ kernels, which takes a few minutes the first time."
	$(INSTALL) --no-build-isolation --editable ".[transformers]"
	@touch $@

$(VENV)/.dev: $(VENV)/.$(STACK) | $(VENV)/.built
	$(INSTALL) --no-build-isolation --editable ".[dev]"
	@touch $@
