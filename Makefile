PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
PROMPT ?= Explain how a CPU's branch predictor works, in two short paragraphs.
export PROMPT

BIN := .venv/bin
# Python sources are linked into the environment, so only these call for a new install.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: run test clean

run: .venv/.installed
	@$(BIN)/forecheck generate --model "$(MODEL)" --temperature 0 --max-tokens 256 "$$PROMPT"

test: .venv/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

clean:
	rm -rf .venv build dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing Forecheck into .venv and compiling its kernels. This takes a minute." >&2
	@$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.installed-for-tests: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]" --config-settings=cmake.define.FORECHECK_WERROR=ON
	@touch $@ .venv/.installed
