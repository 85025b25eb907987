# `make demo` and `make test` do all their own set-up. docs/development.md explains each target.

PYTHON ?= python3
VENV ?= .venv
LIBRARIES_VENV ?= .venv-libraries
PYTEST_ARGS ?=
BIN := $(abspath $(VENV))/bin
PY := "$(BIN)/python"
# Compiling every module of torch takes longer than all the rest. Python compiles those that it imports.
INSTALL := $(PY) -m pip install --quiet --no-compile
SOURCES := $(shell find csrc -type f) setup.py
SANITIZED := build/sanitized
OWN_TARGETS := --ignore tests/frameworks --ignore tests/libraries --ignore tests/platforms
# The first job is mostly waiting for downloads, so there is room for a compiler beside it.
TOGETHER := $(MAKE) --no-print-directory --jobs 3 --output-sync=target

export PATH := $(BIN):$(PATH)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-frameworks test-libraries libraries develop lint pytest sanitize check-wheel benchmark wheels clean

demo:
	@$(TOGETHER) $(VENV)/.base build/.in-place
	$(PY) -m slabloader demo $(DEMO_ARGS)

# The tests themselves have the machine alone: many of them watch processes against a deadline.
test:
	@$(TOGETHER) lint build/.in-place $(SANITIZED)/.built check-wheel
	@$(MAKE) --no-print-directory pytest sanitize

test-frameworks: $(VENV)/.frameworks build/.in-place
	$(PY) -m pytest -n 2 tests/frameworks $(PYTEST_ARGS)

# torchvision needs a later torch, so this has an environment of its own. The compiled modules serve both.
test-libraries: build/.in-place
	@$(MAKE) --no-print-directory VENV="$(LIBRARIES_VENV)" libraries

libraries: $(VENV)/.libraries
	$(PY) -m pytest -n 2 --maxschedchunk 1 tests/libraries $(PYTEST_ARGS)

develop:
	@$(TOGETHER) $(VENV)/.frameworks build/.in-place

lint: $(VENV)/.test
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

pytest: $(VENV)/.test build/.in-place
	$(PY) -m pytest -n 2 $(OWN_TARGETS) $(PYTEST_ARGS)

# Python itself is not instrumented, so the runtime is preloaded, with libstdc++ for torch's exceptions.
# Python and torch free little at exit: tests/conftest.py looks for leaks instead.
sanitize: export PYTHONPATH := $(abspath $(SANITIZED))/lib
sanitize: export PYTHONMALLOC := malloc
sanitize: export ASAN_OPTIONS := detect_leaks=0:allocator_may_return_null=1:handle_segv=0:handle_sigbus=0:malloc_context_size=2
sanitize: export UBSAN_OPTIONS := print_stacktrace=1
sanitize: PRELOAD = LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) libstdc++.so.6"
sanitize: $(VENV)/.test $(SANITIZED)/.built
	rm -rf $(SANITIZED)/lib && mkdir $(SANITIZED)/lib
	tar -c --exclude='*.so' --exclude=__pycache__ -C collator slabloader -C ../supervisor slabwatch | tar -x -C $(SANITIZED)/lib
	cp -R $(SANITIZED)/extensions/. $(SANITIZED)/lib
	$(PRELOAD) $(PY) -c 'import slabwatch._process as m; assert "$(SANITIZED)" in m.__file__, m.__file__'
	$(PRELOAD) $(PY) -m pytest -n 2 -m native $(OWN_TARGETS) --capture=sys $(PYTEST_ARGS)

check-wheel: build/.wheel $(VENV)/.base
	$(PY) -m tools.check_wheel build/dist/*.whl

benchmark: $(VENV)/.peers build/.in-place
	$(PY) -m tools.benchmark $(BENCHMARK_ARGS)

wheels: $(VENV)/.wheels
	$(PY) -m tools.build_wheels

clean:
	rm -rf build dist wheelhouse *.egg-info
	find collator supervisor -name '*.so' -delete

# Set-up. Each step leaves a stamp file, and the installs form one chain, since pip takes no lock.

$(VENV)/.build: pyproject.toml
	test -x $(PY) || $(PYTHON) -m venv "$(VENV)"
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) --group build
	SLABLOADER_BUILD_ONLY=nothing $(INSTALL) --no-deps --no-build-isolation --editable .
	@touch $@

$(VENV)/.base: $(VENV)/.build
	$(INSTALL) --group base
	@touch $@

$(VENV)/.test: $(VENV)/.base
	$(INSTALL) --group test
	@touch $@

$(VENV)/.frameworks: $(VENV)/.test
	$(INSTALL) --group frameworks
	@touch $@

$(VENV)/.libraries: $(VENV)/.build
	$(INSTALL) --group libraries
	@touch $@

$(VENV)/.peers: $(VENV)/.base
	SLABLOADER_BUILD_ONLY=nothing $(INSTALL) --no-build-isolation --group base --editable '.[peers]'
	@touch $@

$(VENV)/.wheels: $(VENV)/.base
	$(INSTALL) --group wheels
	@touch $@

build/.in-place: $(VENV)/.build $(SOURCES)
	$(PY) setup.py --quiet build_ext --inplace
	@touch $@

# After the other build, whose generated C it reuses.
$(SANITIZED)/.built: build/.in-place
	SLABLOADER_SANITIZE=1 $(PY) setup.py --quiet build_ext --build-lib $(SANITIZED)/extensions --build-temp $(SANITIZED)/objects
	@touch $@

# `build` makes the sdist, and the wheel from that, so a file missing from the sdist fails here.
build/.wheel: build/.in-place MANIFEST.in $(shell find collator supervisor -name '*.py' -o -name '*.pyi')
	rm -rf build/dist
	$(PY) -m build --quiet --no-isolation --outdir build/dist
	@touch $@
