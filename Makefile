# Every target first sets up what it needs, under .venv.
PYTHON ?= python3
# The extra that `make demo` installs: cu12 for a V100, or for a driver older than 580.
CUDA ?= cu13

VENV := .venv
BIN := $(VENV)/bin
# An environment of its own, because the bindings load the newest NVRTC that is installed beside them.
CU12 := $(VENV)/cu12
CPP_FILES := $(shell find src tests -name '*.cuh' -o -name '*.cu' -o -name '*.h' -o -name '*.hpp' -o -name '*.cpp')
OWN_CACHE := FALCHION_CACHE_DIR="$(CURDIR)/$(VENV)/test-cache"

.PHONY: demo test lint format pytest sm70

demo: $(VENV)/.installed-$(CUDA)
	$(BIN)/falchion demo

# Installing and linting use one core each, so they run beside another step.
test:
	$(MAKE) --no-print-directory --jobs=2 sm70 lint pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

pytest: $(VENV)/.installed-dev
	$(OWN_CACHE) $(BIN)/python -m pytest -n auto --dist worksteal

sm70: $(CU12)/.installed
	$(OWN_CACHE) FALCHION_TEST_REQUIRE_SM70=1 $(CU12)/bin/python -m pytest -n auto tests/test_compile.py -k sm70

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-cu%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[cu$*]'
	touch $@

$(VENV)/.installed-dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements-dev.txt --editable '.[cu13]'
	@# pip would use one core. Like pip, pass over files that are written for a newer Python.
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib src || true
	touch $@

$(CU12)/.installed: pyproject.toml requirements-cu12.txt | $(BIN)/python
	$(BIN)/python -m venv $(CU12)
	$(CU12)/bin/python -m pip install --quiet --requirement requirements-cu12.txt --editable '.[cu12]'
	touch $@
