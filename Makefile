PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint
test: .venv/dev
	$(BIN)/python -m pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/dev:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e . -r requirements/dev.txt
	touch $@
