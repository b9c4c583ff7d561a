# Every target sets up what it needs. It takes Python 3.10 or newer, make and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# torchdata 0.9 is the oracle for the catalogue. It has its own folder, as 0.11 is a peer too.
ORACLE := $(VENV)/peers/torchdata-0.9

.PHONY: demo test lint bench build dev clean

demo: build
	$(BIN)/python examples/text_loader.py $(if $(FOLDER),"$(FOLDER)")

test: dev
	$(BIN)/python -m pytest $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint _native/*.pyx _native/*.pxd
	$(BIN)/mypy

bench: dev
	set -e; for name in $(or $(ONLY),$(BENCHMARKS)); do $(BIN)/python benchmarks/$$name.py; done

BENCHMARKS := overhead

# setuptools compares times itself, so this is quick unless a source has changed.
build: $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

dev: build $(VENV)/installed-dev

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) "setuptools>=77" "Cython>=3.3"
	$(PIP) --no-build-isolation --editable . --config-settings editable_mode=compat
	touch $@

$(VENV)/installed-dev: requirements-dev.txt $(VENV)/installed
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps --upgrade --target $(ORACLE) torchdata==0.9.0
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info _native/*.so
