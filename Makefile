PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
IN_PARALLEL := --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder
PYTEST := $(BIN)/pytest $(IN_PARALLEL)
QUICK := -m 'not (ray or own_ray or slow or long)' --ignore tests/on_ray
# Chooses the slice of the long tests that `make test` runs.
COMMIT := $(shell git rev-parse HEAD 2>/dev/null || echo 0)
# A second environment, with each dependency at its lower bound. It does not hold packtune itself.
OLDEST ?= .venv-oldest
# uv compiles no bytecode, so Python must be free to keep that of the modules in use.
OLDEST_PYTEST := PYTHONDONTWRITEBYTECODE= PYTHONPATH='$(CURDIR)' $(OLDEST)/bin/python -m pytest $(IN_PARALLEL)
# Beside the quick tier, the tests that lean most on other libraries.
OLDEST_TESTS := tests/analysis tests/envs/test_arcade.py tests/release/test_folders.py tests/store \
	tests/sweeps/test_searches.py tests/interop \
	tests/on_ray/test_export.py::test_the_exported_spec_repeats_the_best_config_and_the_study_opens \
	tests/on_ray/test_export.py::test_a_pixel_policy_is_exported_with_its_video \
	tests/commands/test_cli.py::test_run_check_and_report

.PHONY: demo quick test long oldest lint docs install

demo: install
	$(BIN)/packtune run examples/cartpole.yaml --out results/demo

quick: install
	$(PYTEST) $(QUICK)

# mypy needs a core for a minute, and takes what the tests leave idle.
test: install
	nice -n 19 $(MAKE) lint & $(PYTEST) --long-slice $(COMMIT); tested=$$?; wait $$! && exit $$tested

long: install oldest
	$(PYTEST) -m long

oldest: $(OLDEST)/installed
	$(OLDEST_PYTEST) $(QUICK)
	$(OLDEST_PYTEST) -m '(ray or own_ray or slow) and not long' $(OLDEST_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/write_parameters.py
	$(BIN)/mkdocs build --quiet

install: $(VENV)/installed

# uv installs in a third of pip's time. torch comes through pip, whose settings may name a CPU build.
# All is compiled here: where Python may write no bytecode, every new process would do that again.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt torch uv
	$(BIN)/uv pip install --quiet --python $(VENV) --compile-bytecode --constraint constraints.txt \
		--editable '.[dev]'
	$(BIN)/python -m compileall -q packtune
	touch $@

# VMAS, its gym, and the release of antlr that Hydra needs have no wheels.
$(OLDEST)/installed: pyproject.toml tests/lower_bounds.py
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet uv
	$(OLDEST)/bin/python tests/lower_bounds.py > $(OLDEST)/pins.txt
	$(OLDEST)/bin/python -m uv pip install --quiet --python $(OLDEST) --only-binary :all: \
		--no-binary antlr4-python3-runtime --no-binary vmas --no-binary gym \
		--constraint $(OLDEST)/pins.txt --requirement pyproject.toml --all-extras
	touch $@
