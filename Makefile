# onnxruntime, which the tests need, has no build for a later Python.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4
SOURCES := $(shell find src -name '*.py' -o -name '*.json' -o -name '*.pth') pyproject.toml setup.py
QUERIES ?= $(VENV)/recorded.jsonl
SCALE ?= 100
SEED ?= 1

.PHONY: run test test-slow test-compiled test-interpreted test-pythons test-torch-versions
.PHONY: lint docs fuzz fuzz-pipelines bench dist clean

# From the source as it is, so that a first look waits for no compiler.
run: $(VENV)/torch
	PYTHONPATH=$(CURDIR)/src $(BIN)/python examples/one_program.py

test: test-compiled test-interpreted

test-slow: $(VENV)/tools $(VENV)/installed
	$(PYTEST) -m slow

test-compiled: $(VENV)/tools $(VENV)/installed
	$(BIN)/python -c "import dimwise; assert dimwise.COMPILED, 'the build found no C compiler'"
	$(PYTEST)

# Tracing with torch takes minutes and differs little between the builds, so it is left out here.
test-interpreted: $(VENV)/tools
	PYTHONPATH=$(CURDIR)/src $(PYTEST) --ignore tests/torch --ignore tests/executorch

# Each Python gets an environment without torch, whose tests then skip.
PYTHONS ?= python3.14 python3.15
TESTS ?= tests
test-pythons:
	set -e; for python in $(PYTHONS); do \
	    tag=$$($$python -c 'import sys; print(sys.implementation.cache_tag)'); \
	    venv=$(VENV)-$$tag; $$python -m venv $$venv; rm -rf build/lib; \
	    DIMWISE_INTERPRETED=1 $$venv/bin/python -m pip install --quiet \
	        ".[loops,sympy]" hypothesis pytest z3-solver; \
	    $$venv/bin/python -m pytest -q $(TESTS); \
	done

# The plug-in on other releases of torch, each in its own environment. Those are several GB each.
TORCH_VERSIONS ?= torch==2.13.* torch==2.14.* torch==2.15.* torch
test-torch-versions:
	set -ef; for torch in $(TORCH_VERSIONS); do \
	    venv=$(VENV)/$$(echo $$torch | tr -cd a-z0-9); $(PYTHON) -m venv $$venv; \
	    $$venv/bin/python -m pip install --quiet --upgrade $$torch triton numpy pytest hypothesis .; \
	    $$venv/bin/python -m dimwise.torch.fit || true; \
	    OMP_NUM_THREADS=1 $$venv/bin/python -m pytest -q tests/torch tests/sympy; \
	done

lint: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/tools
	PYTHONPATH=$(CURDIR)/src $(BIN)/mkdocs build

# The source archive and the pure-Python wheel. cibuildwheel makes the compiled ones.
dist: | $(BIN)/python
	$(PIP) build
	DIMWISE_INTERPRETED=1 $(BIN)/python -m build

fuzz: $(VENV)/tools $(VENV)/installed
	DIMWISE_FUZZ_SCALE=$(SCALE) DIMWISE_FUZZ_SEED=$(SEED) $(PYTEST) -m fuzz --ignore tests/torch
	$(PIP) atheris
	for target in tests/*/fuzz_*.py; do \
	    PYTHONPATH=src:tests $(BIN)/python $$target -max_total_time=60 || exit 1; \
	done

PIPELINES := OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m support.pipelines
fuzz-pipelines: $(VENV)/tools $(VENV)/installed
	$(PIPELINES) export $(SEED)000000 3000
	$(PIPELINES) aot_eager $(SEED)000000 1000
	$(PIPELINES) triton $(SEED)000000 500
	$(PIPELINES) cpp $(SEED)000000 300
	$(PIPELINES) onnx $(SEED)000000 300
	$(PIPELINES) executorch $(SEED)000000 150
	$(PIPELINES) aoti $(SEED)000000 200

bench: $(VENV)/tools $(VENV)/installed $(QUERIES)
	$(PIP) apache-tvm
	$(BIN)/python benchmarks/queries.py $(QUERIES)
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/plugin.py --check
	$(BIN)/python benchmarks/routes.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/loops.py

clean:
	rm -rf $(VENV) $(VENV)-* build dist src/*.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/tools: requirements-dev.txt | $(BIN)/python
	$(PIP) -r requirements-dev.txt
	touch $@

$(VENV)/torch: requirements-dev.txt | $(BIN)/python
	$(PIP) --constraint requirements-dev.txt torch numpy msgspec mypy_extensions tqdm
	touch $@

$(VENV)/recorded.jsonl: benchmarks/recorded.jsonl.xz | $(BIN)/python
	$(BIN)/python -c "import lzma; open('$@', 'wb').write(lzma.open('$<').read())"

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	rm -rf build/lib*
	$(PIP) .
	touch $@
