PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
DEVICE ?= cpu
VERSIONS ?= 3.11:2.13.0 3.12:2.13.0 3.13:2.14.1 3.14:2.14.1
LOWEST = $(shell grep -oE '(numpy|llvmlite|safetensors|pygraphviz|onnx)>=[0-9.]+' pyproject.toml | tr '>' =)
ON_WINDOWS ?= tests/test_contract.py tests/native tests/private tests/view \
	tests/shipping/test_saving.py tests/shipping/test_loading_safely.py
ON_ARM ?= tests/native/test_halves.py tests/native/test_grouped_weights.py
BIN = $(VENV)/bin

.PHONY: demo test lint types wheel browser jupyter conformance varied-conformance onnx-conformance frameworks versions lowest windows arm null-gpu pytest bench tutorials lab

demo: $(VENV)/.base
	$(BIN)/python -m eagertrace demo

# Steps that use only one core run in pairs.
test:
	$(MAKE) -j2 browser lint
	$(MAKE) -j2 types wheel
	$(MAKE) pytest

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy knows nothing of package-dir, so it reads links laid out as the installed package is.
types: $(VENV)/.test
	@mkdir -p build/typed/eagertrace
	@find build/typed -xtype l -delete
	@ln -sf $(CURDIR)/api/*.py $(CURDIR)/api/quantize $(CURDIR)/ops $(CURDIR)/eager $(CURDIR)/graph build/typed/eagertrace
	@ln -sfn $(CURDIR)/trace build/typed/eagertrace/tracing
	cd build/typed && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml -p eagertrace

wheel: $(VENV)/.test
	bash .ci/check-wheel $(BIN)/python

browser:
	bash .ci/get-chromium

jupyter: $(VENV)/.test $(VENV)/.jupyter browser
	$(BIN)/pytest -q tests/view/in_jupyterlab.py

conformance: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python tests/conformance/op_conformance.py --device $(DEVICE)

varied-conformance: $(VENV)/.test
	PYTHONPATH=tests:tests/contract $(BIN)/python tests/conformance/varied_conformance.py

onnx-conformance: $(VENV)/.test $(VENV)/.bench
	PYTHONPATH=tests $(BIN)/python tests/conformance/onnx_conformance.py --beside-torch

frameworks: $(VENV)/.test $(VENV)/.frameworks
	FRAMEWORKS=1 $(BIN)/pytest -q tests/frameworks

# Each pair is a Python and a torch, and gets an environment of its own.
versions:
	set -e; for pair in $(VERSIONS); do \
		python=$${pair%:*}; torch=$${pair#*:}; \
		$(MAKE) pytest PYTHON=python$$python TORCH=$$torch VENV=build/venvs/$$python-$$torch; \
	done

# They go in front of those that are installed. transformers refuses an older safetensors.
lowest: $(VENV)/.test
	$(BIN)/python -m pip install -q --upgrade --no-deps --target build/lowest $(LOWEST)
	echo "import pytest; pytest.skip('too old', allow_module_level=True)" >build/lowest/transformers.py
	PYTHONPATH=$(CURDIR)/build/lowest $(BIN)/pytest -q --ignore tests/test_tutorials.py $(TESTS)

# A fall back to one thread, or to eager, would be a warning.
windows:
	.ci/wine-python -W error -m eagertrace demo
	OMP_WAIT_POLICY=passive .ci/wine-python -m pytest -q -p no:cacheprovider $(ON_WINDOWS)

arm:
	.ci/arm-python -m pytest -q -p no:cacheprovider $(ON_ARM)

null-gpu: $(VENV)/.test
	VENV=$(VENV) .ci/null-gpu-python -m pytest -q tests/cuda/on_null_gpu.py

# Threads that spin while they wait would starve the other workers.
pytest: $(VENV)/.test browser
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/race.py
	$(BIN)/python benchmarks/job_race.py

tutorials: $(VENV)/.tutorials
	$(BIN)/python tutorials/runner.py

lab: $(VENV)/.tutorials
	$(BIN)/jupyter-lab --LabApp.default_url=/lab/tree/tutorials/1_first_trace.ipynb

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==$(TORCH) -e .
	@touch $@

$(VENV)/.test $(VENV)/.bench $(VENV)/.frameworks $(VENV)/.jupyter $(VENV)/.tutorials: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q torch==$(TORCH) -e ".[$*]"
	@touch $@
