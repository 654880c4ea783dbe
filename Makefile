# make demo    set up .venv and answer a question with the default model
# make test    set up and run the default tests
# make setup   only set up; rebuilds the compiled libraries if their sources changed
# make lint    ruff, mypy and the import contracts
#
# PYTHON=... picks the interpreter. CUDA=12 or CUDA=13 picks the wheels, which otherwise follow the
# installed driver: CUDA 13 needs 580 or later.

PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
ifeq ($(filter 12 13,$(CUDA)),)
override CUDA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. '$$1 + 0 > 0 && $$1 + 0 < 580 { old = 1 } END { print old ? 12 : 13 }')
endif
PROMPT ?= Why is the sky blue? Answer in two sentences.

BIN := .venv/bin
INSTALLED := .venv/installed-cuda$(CUDA)
DEVICES := src/ntransformer/devices
CAPI := src/ntransformer/capi
STORAGE := src/ntransformer/storage
LIBRARIES := $(DEVICES)/cpu/libkernels.so $(STORAGE)/libread_queue.so $(CAPI)/libntransformer.so
CHECKED := $(wildcard setup.py src tests scripts bench)

ifeq ($(CUDA),12)
EXTRAS := dev,cuda12
PINS := grep -v '^cuda-bindings' constraints.txt
else
EXTRAS := dev
PINS := cat constraints.txt
endif

.PHONY: demo test setup lint clean

demo: setup
	$(BIN)/ntransformer --chat -p "$(PROMPT)" </dev/null

# The workers fill the cores already, so NumPy gets one thread in each. Container images often turn
# bytecode off, and each of the many commands that the tests start would compile the package anew.
test: setup .venv/llama-vocabulary
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
		$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# A second make, because installing may just have built the libraries.
setup: $(INSTALLED)
	@$(MAKE) --silent $(LIBRARIES)

lint: setup
	$(BIN)/ruff check $(CHECKED)
	$(BIN)/ruff format --check $(CHECKED)
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv .tools .*_cache .hypothesis build dist src/*.egg-info $(LIBRARIES)

$(BIN)/pip:
	$(or $(PYTHON),$(error Python 3.11 or later was not found. Name it with PYTHON=...)) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	rm -f .venv/installed-*
	$(PINS) >.venv/constraints.txt
	$(BIN)/pip install --quiet --disable-pip-version-check -c .venv/constraints.txt -e '.[$(EXTRAS)]'
ifeq ($(CUDA),12)
	$(BIN)/pip uninstall --quiet --yes nvidia-cuda-nvrtc
endif
	touch $@

# The tests read only this package's copy of Llama 3's vocabulary.
.venv/llama-vocabulary: constraints.txt | $(INSTALLED)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps -c constraints.txt llama-models
	touch $@

$(DEVICES)/cpu/libkernels.so: setup.py $(wildcard $(DEVICES)/*.h $(DEVICES)/cpu/kernels/*)
	echo 'Building the CPU kernels'
	$(BIN)/python setup.py --quiet build_ext --inplace --force

$(STORAGE)/libread_queue.so: setup.py $(STORAGE)/read_queue.c
	echo 'Building the read queue'
	$(BIN)/python setup.py --quiet build_ext --inplace

$(CAPI)/libntransformer.so: setup.py $(wildcard $(CAPI)/include/* $(CAPI)/library/*)
	echo 'Building the C library'
	$(BIN)/python setup.py --quiet build_ext --inplace
