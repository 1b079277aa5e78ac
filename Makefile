# The tuner's apache-tvm-ffi and the benchmarks' onnxruntime have no build for Python 3.15.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
# The release that development uses. Users may have any from 2.11 on.
TORCH ?= torch==2.16.0
PYTEST_FLAGS ?=

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(VENV)/bin/tvm-rope demo

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(PYTEST_FLAGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet '$(TORCH)' --editable '.[cuda]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
