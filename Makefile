# Every target sets up what it needs. It takes Python 3.10 or newer, make and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most of the peers' modules are never imported, so each is compiled and cached at its first use.
PIP := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# torchdata 0.9 is the oracle for the catalogue. It has its own folder, as 0.11 is a peer too.
ORACLE := $(VENV)/peers/torchdata-0.9

# One more than the cores, as many tests wait. A file's tests stay together, to share fixtures.
JOBS ?= $(shell $(PYTHON) -c "import os; print(min(os.cpu_count() + 1, 8))")
PARALLEL = --numprocesses $(JOBS) --dist loadfile
PYTEST = $(BIN)/python -m pytest $(PARALLEL)

.PHONY: demo test test-quick lint bench package test-python test-versions sanitize fuzz mutate
.PHONY: compile build dev browser versions clean exam exam-advice exam-overhead exam-peers

demo: build
	$(BIN)/python examples/text_loader.py $(if $(FOLDER),"$(FOLDER)")

test:
	$(MAKE) --jobs 3 dev browser
	$(PYTEST) $(ARGS)

test-quick: build $(VENV)/installed-test
	$(PYTEST) --without-peers --clock-free $(ARGS)

# Rows of tests/on_versions.sh, by their release of torch.
TORCH ?= 2.4 2.7 2.10 2.14
test-versions: build
	tests/on_versions.sh $(BIN)/python test $(TORCH) -- $(PARALLEL) $(ARGS)

versions:
	tests/on_versions.sh $(PYTHON) install $(TORCH)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint _native/*/*.pyx _native/*/*.pxd _native/*/*.pxi
	$(BIN)/python tests/native_imports.py
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

BENCHMARKS := overhead parallel tracing diagnosis reading views catalogue readers storage \
	earlier_commit endurance importing transfer inside in_the_field resuming resizing watching \
	self_sizing tuning headline loops checks
bench: dev $(VENV)/installed-field
	set -e; for name in $(or $(ONLY),$(BENCHMARKS)); do $(BIN)/python benchmarks/$$name.py; done

# The published programs need another torch, so they have their own environment.
PUBLISHED := build/published
exam: $(PUBLISHED)/installed
	$(PUBLISHED)/bin/python benchmarks/published.py $(ARGS)

exam-advice: $(PUBLISHED)/installed
	$(PUBLISHED)/bin/python benchmarks/advice.py $(ARGS)

exam-overhead: $(PUBLISHED)/installed
	$(PUBLISHED)/bin/python benchmarks/run_command.py $(ARGS)

exam-peers: $(PUBLISHED)/installed
	$(PUBLISHED)/bin/python benchmarks/other_profilers.py $(ARGS)

package: dev
	tests/check_package.sh $(BIN)/python $(or $(FROM),wheel)

fuzz: dev
	$(BIN)/python tests/fuzz.py $(or $(SECONDS),120)

mutate: build $(VENV)/installed-test
	$(BIN)/python tests/mutate.py $(ARGS)

# These two build a copy of the sources, so that the checkout's own build stays as it is.
COPY = build/$@
IN_COPY = rm -rf $(COPY) && mkdir -p $(COPY) && \
	git ls-files -co --exclude-standard | tar -cf - -T - | tar -xf - -C $(COPY) && cd $(COPY) &&
WITHOUT_PEERS = .venv/bin/python -m pytest --without-peers $(ARGS)

test-python: browser
	$(IN_COPY) $(MAKE) VENV=.venv .venv/installed-test build && $(WITHOUT_PEERS)

SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
# Before gcc 15 the sanitizer's own locks do not survive a fork beside a thread, and workers hang.
# The newer runtime serves code from gcc 12 on, and comes from conda-forge.
ASAN ?= $(abspath build/asan)
$(ASAN)/lib/libasan.so:
	micromamba create --yes --quiet --prefix $(ASAN) --override-channels --channel conda-forge \
		"libsanitizer=15"

# Python never frees everything at exit, so leaks are left to the tests of reference counts.
# Chromium does not start with the sanitizer preloaded, and greenlet copies guarded stack memory.
# The sanitizer holds freed memory back, which a cap on memory does not allow for.
sanitize: $(ASAN)/lib/libasan.so
	$(IN_COPY) CFLAGS="-O1 -g $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		$(MAKE) VENV=.venv .venv/installed-test build && \
	LD_PRELOAD="$(ASAN)/lib/libasan.so $(ASAN)/lib/libstdc++.so.6" PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:handle_segv=0:handle_sigbus=0:allocator_may_return_null=1 \
		$(WITHOUT_PEERS) --ignore-glob "*_in_a_browser.py" -k "not greenlets and not within_a_gigabyte"

# The HTML report is tested in a real browser. Only root on Debian gets it installed unasked.
browser:
	@command -v chromium >/dev/null || \
	{ [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium >/dev/null; } || \
	echo "Chromium is not on the path: the tests of the HTML report will fail without it." >&2

# setuptools compares times itself, so this is quick unless a source has changed.
compile: $(VENV)/installed-tools
	$(BIN)/python setup.py --quiet build_ext --inplace
	$(BIN)/python -m compileall -q _native datapipes instrument export

build: $(VENV)/installed

# The core compiles while pip installs. Two pips never run at once.
dev: compile $(VENV)/installed-dev
	$(MAKE) --assume-old=compile $(VENV)/installed

$(VENV)/installed-tools:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) "setuptools>=77" "Cython>=3.3"
	touch $@

$(VENV)/installed: pyproject.toml | compile
	$(PIP) --no-build-isolation --editable . --config-settings editable_mode=compat
	touch $@

$(VENV)/installed-test: requirements-test.txt $(VENV)/installed-tools
	$(PIP) --requirement requirements-test.txt
	touch $@

$(VENV)/installed-dev: requirements-dev.txt $(VENV)/installed-test
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps --upgrade --target $(ORACLE) torchdata==0.9.0
	touch $@

$(VENV)/installed-field: benchmarks/field/requirements.txt | dev
	$(PIP) --requirement $<
	$(PIP) --no-deps litdata==0.2.78
	touch $@

$(PUBLISHED)/installed: benchmarks/field/published/requirements.txt pyproject.toml | compile
	test -x $(PUBLISHED)/bin/python || $(PYTHON) -m venv $(PUBLISHED)
	$(PUBLISHED)/bin/python -m pip install --quiet --no-compile --requirement $<
	$(PUBLISHED)/bin/python -m pip install --quiet --no-compile --no-build-isolation --editable . \
		--config-settings editable_mode=compat
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info _native/*/*.so
