PYTHON ?= python3
VENV ?= .venv

.PHONY: run test lint

run: $(VENV)/installed
	$(VENV)/bin/mtplx tune

test: $(VENV)/installed-dev
	$(VENV)/bin/python -c "import mtplx.kernels as k; k.select_backend()"
	$(VENV)/bin/pytest -n 2 --dist loadgroup

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('mtplx needs Python 3.11 or newer. Try: make PYTHON=python3.12')"
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
