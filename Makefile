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
NEED_MORE_PACKAGES := $(addprefix --ignore tests/,docs frameworks libraries platforms)
# The first job is mostly waiting for downloads, so there is room for a compiler beside it.
TOGETHER := $(MAKE) --no-print-directory --jobs 3 --output-sync=target

PLATFORMS ?= .venv-platforms
PLATFORM_TESTS := test-gvisor test-arm test-oldest test-newest test-private-names test-slurm
PYTHON_oldest ?= 3.10
PYTHON_newest ?= 3.15
tests_in = $(patsubst %,tests/$1/test_%.py,$2)
GVISOR_TESTS ?= tests/faults $(call tests_in,supervisor,worker_children worker_group run status hangs)
ARM_TESTS ?= tests/collate tests/pixels $(call tests_in,datasets,convert gather images)
VERSION_TESTS ?= tests/collate tests/pixels tests/known tests/test_missing_names.py $(call tests_in,faults,recovery refused_calls) \
	$(call tests_in,loader,like_torch contract errors install resume start_methods torch_names torch_wording) \
	$(call tests_in,datasets,convert gather cache images image_files) $(call tests_in,slabs,plug_in transport) \
	$(call tests_in,sharing,seeding) $(call tests_in,frameworks,lightning compile)

export PATH := $(BIN):$(PATH)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-frameworks test-libraries libraries test-platforms develop lint pytest sanitize check-wheel benchmark wheels clean
.PHONY: demo-packages test-all docs reference $(PLATFORM_TESTS)

# It trains on torchvision's FashionMNIST, so it runs in the environment that has torchvision.
demo:
	@$(TOGETHER) build/.in-place demo-packages
	"$(LIBRARIES_VENV)/bin/python" -m tools.demo $(DEMO_ARGS)

demo-packages:
	@$(MAKE) --no-print-directory VENV="$(LIBRARIES_VENV)" "$(LIBRARIES_VENV)/.demo"

# The tests themselves have the machine alone: many of them watch processes against a deadline.
test:
	@$(TOGETHER) lint build/.in-place
	@$(MAKE) --no-print-directory pytest

test-all: test
	@$(TOGETHER) $(SANITIZED)/.built check-wheel $(VENV)/.docs
	@$(MAKE) --no-print-directory --jobs 1 sanitize test-frameworks docs test-libraries

docs: $(VENV)/.docs build/.in-place
	$(PY) -m mkdocs build
	$(PY) -m pytest -n 2 tests/docs $(PYTEST_ARGS)

reference: $(VENV)/.frameworks build/.in-place
	$(PY) -m tools.reference

test-frameworks: $(VENV)/.frameworks build/.in-place
	$(PY) -m pytest -n 2 tests/frameworks $(PYTEST_ARGS)

# torchvision needs a later torch, so this has an environment of its own. The compiled modules serve both.
test-libraries: build/.in-place
	@$(MAKE) --no-print-directory VENV="$(LIBRARIES_VENV)" libraries

libraries: $(VENV)/.libraries
	$(PY) -m pytest -n 2 --maxschedchunk 1 tests/libraries $(PYTEST_ARGS)

# One after the other, and each also if another has failed. CI does not run them.
test-platforms:
	@$(MAKE) --no-print-directory --jobs 1 --keep-going $(PLATFORM_TESTS)

# The shell is the sandbox's first process, and reaps its orphans. Writes go to an overlay in memory.
test-gvisor: $(VENV)/.test build/.in-place $(PLATFORMS)/.apt-runsc
	SLABLOADER_SLOWNESS=5 runsc --root="$(abspath $(PLATFORMS))/runsc" --network=none --ignore-cgroups do \
		sh -c '"$$@"; exit' - $(PY) -m pytest $(GVISOR_TESTS) $(PYTEST_ARGS) </dev/null

test-arm: $(PLATFORMS)/arm/.built
	"$(PLATFORMS)/arm/python" -m pytest --timeout 900 $(ARM_TESTS) $(PYTEST_ARGS)

test-oldest test-newest: test-%: $(PLATFORMS)/%/.built
	"$(PLATFORMS)/$*/bin/python" -m pytest $(VERSION_TESTS) $(PYTEST_ARGS)

test-private-names: $(VENV)/.test build/.in-place
	$(PY) -m pytest tests/platforms/test_private_names.py $(PYTEST_ARGS)

test-slurm: $(VENV)/.test build/.in-place $(PLATFORMS)/.apt-slurm-wlm $(PLATFORMS)/.apt-munge $(PLATFORMS)/.apt-iproute2
	$(PY) -m pytest tests/platforms/test_slurm.py $(PYTEST_ARGS)

develop:
	@$(TOGETHER) $(VENV)/.frameworks build/.in-place

lint: $(VENV)/.test
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

pytest: $(VENV)/.test build/.in-place
	$(PY) -m pytest -n 2 $(NEED_MORE_PACKAGES) $(PYTEST_ARGS)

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
	$(PRELOAD) $(PY) -m pytest -n 2 -m native $(NEED_MORE_PACKAGES) --capture=sys $(PYTEST_ARGS)

check-wheel: build/.wheel $(VENV)/.base
	$(PY) -m tools.check_wheel build/dist/*.whl

benchmark: build/.in-place
	@$(MAKE) --no-print-directory VENV="$(LIBRARIES_VENV)" "$(LIBRARIES_VENV)/.benchmark"
	"$(LIBRARIES_VENV)/bin/python" -m tools.benchmark $(BENCHMARK_ARGS)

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

$(VENV)/.docs: $(VENV)/.frameworks
	$(INSTALL) --group docs
	@touch $@

$(VENV)/.demo: $(VENV)/.build
	$(INSTALL) --group demo
	@touch $@

# Mosaic streaming pins older versions of NumPy and transformers, and reads local files without them.
$(VENV)/.libraries: $(VENV)/.demo
	$(INSTALL) --group libraries
	$(INSTALL) --no-deps mosaicml-streaming==0.13.0
	@touch $@

$(VENV)/.benchmark: $(VENV)/.libraries
	SLABLOADER_BUILD_ONLY=nothing $(INSTALL) --no-build-isolation --group benchmark --editable '.[peers]'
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

# Other platforms. Their compiled modules lie beside the ordinary ones, under other suffixes.

.PRECIOUS: $(PLATFORMS)/.apt-% $(PLATFORMS)/%/.packages
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
UV_INSTALL := $(PY) -m uv pip install --quiet

$(VENV)/.platforms: $(VENV)/.test
	$(INSTALL) --group platforms
	@touch $@

$(PLATFORMS)/.apt-%:
	dpkg-query --show --showformat='$${Status}' $* 2>/dev/null | grep -q 'ok installed' || { \
		$(AS_ROOT) apt-get -qq update && $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive \
		apt-get -qq -o DPkg::Lock::Timeout=600 install --no-install-recommends $* >/dev/null; }
	@mkdir -p $(@D) && touch $@

$(PLATFORMS)/%/.packages: $(VENV)/.platforms
	test -x $(@D)/bin/python || micromamba create --quiet --yes --prefix "$(abspath $(@D))" --channel conda-forge python=$(PYTHON_$*)
	$(UV_INSTALL) --python $(@D)/bin/python --upgrade --group $*
	@touch $@

$(PLATFORMS)/%/.built: $(PLATFORMS)/%/.packages build/.in-place
	$(UV_INSTALL) --python $(@D)/bin/python --no-deps --reinstall --editable .
	@touch $@

$(PLATFORMS)/arm/python: tests/platforms/make_arm_python.sh \
		$(addprefix $(PLATFORMS)/.apt-,qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
	$< $(@D)

$(PLATFORMS)/arm/.packages: $(PLATFORMS)/arm/python $(VENV)/.platforms
	$(UV_INSTALL) --python $(PY) --python-platform aarch64-manylinux_2_28 --only-binary :all: --group arm \
		--python-version "$$($< -c 'import sysconfig; print(sysconfig.get_python_version())')" --target $(@D)/packages
	@touch $@

# That Python names the cross compiler as its own, which then runs at full speed.
$(PLATFORMS)/arm/.built: $(PLATFORMS)/arm/.packages build/.in-place
	CPPFLAGS="-idirafter $(@D)/root/usr/include" $(@D)/python setup.py --quiet build_ext --inplace
	@touch $@
