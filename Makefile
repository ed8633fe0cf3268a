# Each target installs what it needs into .venv. tasks.py has the part that Windows needs too.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TASK := VENV=$(VENV) $(PYTHON) tasks.py
QUIET_NPM := --ignore-scripts --no-audit --no-fund --loglevel=error

.PHONY: lab test test-windows test-gpu lint lint-python lint-windows lint-typescript \
	bench browser compiled $(VENV)/.test

lab:  ## JupyterLab, on the starter notebook. ARGS go to JupyterLab.
	$(TASK) lab $(ARGS)

test: browser  ## ARGS go to pytest.
	$(TASK) test $(ARGS)

test-windows:  ## Windows' own Python under Wine, which it sets up. ARGS go to pytest.
	$(PYTHON) -m tests.support.wine -m pytest -n 2 --dist loadfile $(ARGS)

test-gpu:  ## Installs the CuPy that suits the card, and ends with a table of results.
	$(TASK) test-gpu $(ARGS)

lint: lint-python lint-windows lint-typescript

lint-python: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# With a cache of its own, so that it can run beside the other.
lint-windows: $(VENV)/.test
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows

lint-typescript: $(VENV)/.test
	cd extensions && export PATH="$(abspath $(BIN)):$$PATH" && npm ci $(QUIET_NPM) && npm run lint

# Where these two are set, they make NumPy's matrix products 1.7× slower.
bench: compiled browser  ## ARGS name the modules of benchmarks/ to run.
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

browser: $(VENV)/.test
	sh tests/support/get_browser.sh $(VENV)

compiled: $(VENV)/.test
	$(TASK) compile

$(VENV)/.test:
	$(TASK) install
