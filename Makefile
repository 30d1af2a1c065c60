PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
PROMPT ?= Explain how a CPU's branch predictor works, in two short paragraphs.
export PROMPT

# The tests install with --no-compile, so what they import must be able to keep its bytecode.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
GECKO := .venv/geckodriver
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# Python sources are linked into the environment, so only these call for a new install.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: run check lint test test-engine test-hardware test-windows test-arm test-oldest hunt sanitize wheel hardware emulators browser simulator cells clean

run: .venv/.installed
	@$(BIN)/forecheck generate --model "$(MODEL)" --temperature 0 --max-tokens 256 "$$PROMPT"

lint: .venv/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check: lint
	HF_HUB_OFFLINE=1 $(PYTEST) @tests/quick.txt

# The halves run at once. The engine's leaves a core idle whenever it installs, lints, or waits for a browser or a
# server, so the hardware's tests have the lowest priority and fill those gaps.
test:
	@$(MAKE) --jobs --no-print-directory test-engine test-hardware

test-engine: lint emulators browser
	$(PYTEST)

hunt: .venv/.installed-for-tests
	HUNT_COMPARISONS=20000 $(BIN)/pytest -q --capture=no tests/engine/test_hunt.py

wheel:
	PYTHON=$(PYTHON) wheels/build.sh $(ARCH)

test-windows: .venv/.installed-for-tests emulators
	PYTHON=$(PYTHON) tests/windows/run.sh

test-arm: .venv/.installed-for-tests emulators
	$(BIN)/pytest -q tests/emulation/optimised_arm.py
	PYTHON=$(PYTHON) tests/macos/link.sh

OLDEST := build/oldest
# The tests that lean on a dependency, less the long statistical ones.
OLDEST_TESTS := $(addprefix tests/,engine/test_bad_input.py engine/test_state.py sampling/test_filters.py \
	torch_backend/test_models.py test_machine.py text structured checkpoints server cli) \
	--ignore tests/server/test_ray.py --ignore tests/cli/test_verify.py

test-oldest: $(OLDEST)/.installed
	OMP_WAIT_POLICY=PASSIVE $(OLDEST)/bin/pytest -q $(OLDEST_TESTS)

# Whole models are slow under a sanitizer, so there is one of each head size.
SANITIZED_TESTS := tests/kernels tests/sampling/test_filters.py tests/engine/test_real_shapes.py tests/vision/test_towers.py \
	$(addprefix tests/engine/test_streaming.py::,test_every_architecture test_every_format_on_every_path TestDisk) \
	-k 'not test_real_shapes or mistral or gemma3'
SANITIZERS_asan := address,undefined,float-cast-overflow
SANITIZERS_tsan := thread
# Older sanitizers crash where addresses are very random, and containers may forbid turning that off.
UNRANDOMISED = $(shell setarch -R true 2>/dev/null && echo setarch -R)

# This needs Linux and GCC.
sanitize: sanitize-asan sanitize-tsan

# Python leaks by design, and one test asks for more memory than there is.
sanitize-%: export ASAN_OPTIONS := detect_leaks=0 allocator_may_return_null=1
sanitize-%: export UBSAN_OPTIONS := print_stacktrace=1
sanitize-%: export TSAN_OPTIONS := halt_on_error=1
# The first report ends the process, so pytest must not hold back standard error.
sanitize-%: .venv/.installed-for-tests
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/$*/package . $(addprefix --config-settings=, \
		build-dir=build/$*/objects cmake.build-type=RelWithDebInfo install.strip=false \
		cmake.define.FORECHECK_SANITIZE=$(SANITIZERS_$*))
	SANITIZED=build/$*/package OMP_NUM_THREADS=1 $(UNRANDOMISED) \
		env LD_PRELOAD="$$($(CXX) -print-file-name=lib$*.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -q --capture=sys -p support.sanitized_core $(SANITIZED_TESTS)

hardware: .venv/.installed-hardware simulator
	@$(BIN)/forecheck-core run hardware/examples/primes.c --machine practical --fault-rate 0.01 --seed 6 --explain

# These tests have an environment of their own, so that they can start while the engine is being installed.
HARDWARE := build/hardware

test-hardware: $(HARDWARE)/.installed simulator cells
	$(HARDWARE)/bin/ruff check hardware
	$(HARDWARE)/bin/ruff format --check hardware
	cd hardware && ../$(HARDWARE)/bin/mypy
	cd hardware && nice -n 19 ../$(HARDWARE)/bin/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

# Debian's packages $(1), for testing $(2). Only root and CI install them: others are told how.
# apt fails if another apt is running, so parallel jobs take turns.
define install-packages
if ! command -v apt-get >/dev/null || dpkg -s $(1) >/dev/null 2>&1; then :; \
elif [ "$$(id -u)" = 0 ] || [ -n "$$CI" ]; then \
	$$([ "$$(id -u)" = 0 ] || echo sudo) flock --close Makefile sh -c 'apt-get update -qq && apt-get install -qq -y --no-install-recommends $(1)' >/dev/null; \
else echo "To test $(2) too: sudo apt-get install $(1)" >&2; fi
endef

emulators:
	@[ "$$(uname -m)" != x86_64 ] || \
	$(call install-packages,g++-aarch64-linux-gnu qemu-user libsimde-dev clang lld wine wine64 g++-mingw-w64-x86-64-posix,the core for other machines)

# Debian has no driver for Firefox, so that comes from conda-forge.
browser: | $(BIN)/pip
	@$(call install-packages,chromium chromium-driver firefox-esr,the chat page)
	@if command -v geckodriver >/dev/null || [ -x $(GECKO)/bin/geckodriver ]; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/$(GECKO)" --override-channels --channel conda-forge geckodriver; \
	else echo "To test the chat page in Firefox too: install geckodriver, or micromamba to fetch it" >&2; fi

simulator:
	@$(call install-packages,verilator qemu-user picolibc-riscv64-unknown-elf,the checked core)

cells:
	@$(call install-packages,opensta qflow-tech-osu018,the checked core as standard cells)

clean:
	rm -rf .venv build dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing Forecheck into .venv and compiling its kernels. This takes a minute." >&2
	@$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.installed-hardware: hardware/pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable hardware/
	@touch $@

$(HARDWARE)/.installed: hardware/pyproject.toml
	$(PYTHON) -m venv $(HARDWARE)
	$(HARDWARE)/bin/pip install --quiet --no-compile --editable "hardware/[dev]"
	@touch $@

.venv/.installed-for-tests: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]" \
		$(addprefix --config-settings=cmake.define.,FORECHECK_WERROR=ON $(if $(CI),FORECHECK_THIS_CPU_ONLY=ON))
	@touch $@ .venv/.installed

$(OLDEST)/.pinned: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(PYTHON) -P tests/support/bounds.py >$(OLDEST)/pins.txt
	$(OLDEST)/bin/pip install --quiet --requirement $(OLDEST)/pins.txt
	@touch $@

$(OLDEST)/.installed: $(BUILD_INPUTS) $(OLDEST)/.pinned
	$(OLDEST)/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@
