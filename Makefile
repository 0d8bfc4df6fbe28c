PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard cpp/*/*.cpp cpp/*/*.hpp)
CXX_FILES := $(NATIVE) $(wildcard hicache/*/*.cu tests/*/*.cpp)

.PHONY: setup demo test test-slow test-plugins test-gpu lint format

setup: build/.native

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,mooncake]'
	touch $@

build/.native: $(VENV)/.installed setup.py $(NATIVE)
	$(BIN)/python setup.py --quiet build_ext --inplace
	mkdir -p build && touch $@

demo: setup
	$(BIN)/hicache-bench multiturn --clients 10 --rounds 6 --input-len 48 --output-len 2 --concurrency 1

test: setup
	$(BIN)/pytest -m 'not slow and not gpu and not plugins'

test-slow: setup
	$(BIN)/pytest -m 'slow and not gpu and not plugins'

test-plugins: setup
	$(BIN)/pytest -m plugins

test-gpu: setup
	$(BIN)/pytest -m gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)
