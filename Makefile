PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-gpu test-cluster lint bench setup

# The main job. More settings: make run ARGS="workload=gpt2-small precision=bf16"
run: setup
	$(BIN)/trainprint run baseline.missing=create $(ARGS)

# By file, so that the tests of a file share its servers and baselines. conftest.py puts the longest files first.
test: setup
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Several hosts, Slurm and Kubernetes, in namespaces. Run it as root, after tests/cluster/install.sh.
test-cluster: setup
	TRAINPRINT_TEST_EVERYTHING=1 $(BIN)/pytest -q tests/cluster $(ARGS)

# It installs nothing, and uses the Python that already has your GPU's torch: make test-gpu PYTHON=/path/to/python
test-gpu:
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m tests.gpu $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# All of benchmarks/, or some: make bench ARGS="digest recording"
bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,fp8]'
	touch $@
