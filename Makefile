PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: demo quick test long lint docs install

demo: install
	$(BIN)/packtune run examples/cartpole.yaml --out results/demo

quick: install
	$(PYTEST) -m 'not (ray or own_ray or slow or long)' --ignore tests/on_ray

test: lint
	$(PYTEST) -m 'not long'

long: install
	$(PYTEST) -m long

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/write_parameters.py

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
