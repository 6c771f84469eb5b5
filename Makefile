PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PROJECTS := .venv-projects

.PHONY: quickstart test lint benchmark projects

quickstart: $(INSTALLED)
	$(BIN)/lightning fit --config configs/quickstart.yaml

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks

projects: $(PROJECTS)/.installed
	$(PROJECTS)/bin/python -m benchmarks.projects

# torch goes first, so that the development pin satisfies every later range.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(PROJECTS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(PROJECTS)
	$(PROJECTS)/bin/pip install --quiet torch==2.13.0
	$(PROJECTS)/bin/pip install --quiet --editable ".[projects]"
	touch $@
