# Every target sets up what it needs. It takes Python 3.10 or newer, make and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# torchdata 0.9 is the oracle for the catalogue. It has its own folder, as 0.11 is a peer too.
ORACLE := $(VENV)/peers/torchdata-0.9

.PHONY: demo test lint bench package test-python sanitize fuzz build dev browser clean

demo: build
	$(BIN)/python examples/text_loader.py $(if $(FOLDER),"$(FOLDER)")

test: dev browser
	$(BIN)/python -m pytest $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint _native/*.pyx _native/*.pxd
	$(BIN)/mypy

BENCHMARKS := overhead parallel tracing diagnosis reading views catalogue readers storage \
	run_command endurance
bench: dev
	set -e; for name in $(or $(ONLY),$(BENCHMARKS)); do $(BIN)/python benchmarks/$$name.py; done

package: dev
	tests/check_package.sh $(BIN)/python $(or $(FROM),wheel)

fuzz: dev
	$(BIN)/python tests/fuzz.py $(or $(SECONDS),120)

# These two build a copy of the sources, so that the checkout's own build stays as it is.
COPY = build/$@
IN_COPY = rm -rf $(COPY) && mkdir -p $(COPY) && \
	git ls-files -co --exclude-standard | tar -cf - -T - | tar -xf - -C $(COPY) && cd $(COPY) &&
WITHOUT_PEERS = .venv/bin/python -m pytest --without-peers $(ARGS)

test-python: browser
	$(IN_COPY) $(MAKE) VENV=.venv .venv/installed-test build && $(WITHOUT_PEERS)

SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
# Python never frees everything at exit, so leaks are left to the tests of reference counts.
# Chromium does not start with the sanitizer preloaded, and greenlet copies guarded stack memory.
sanitize:
	$(IN_COPY) CFLAGS="-O1 -g $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		$(MAKE) VENV=.venv .venv/installed-test build && \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:handle_segv=0:allocator_may_return_null=1 PYTHONMALLOC=malloc \
		$(WITHOUT_PEERS) --ignore tests/export/test_html_in_a_browser.py -k "not greenlets"

# The HTML report is tested in a real browser. Only root on Debian gets it installed unasked.
browser:
	@command -v chromium >/dev/null || \
	{ [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium >/dev/null; } || \
	echo "Chromium is not on the path: the tests of the HTML report will fail without it." >&2

# setuptools compares times itself, so this is quick unless a source has changed.
build: $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace
	$(BIN)/python -m compileall -q datapipes instrument export

dev: build $(VENV)/installed-dev

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) "setuptools>=77" "Cython>=3.3"
	$(PIP) --no-build-isolation --editable . --config-settings editable_mode=compat
	touch $@

$(VENV)/installed-test: requirements-test.txt $(VENV)/installed
	$(PIP) --requirement requirements-test.txt
	touch $@

$(VENV)/installed-dev: requirements-dev.txt $(VENV)/installed-test
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps --upgrade --target $(ORACLE) torchdata==0.9.0
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info _native/*.so
