PROJECT_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PROJECT_PYTHON) -c '' 2>/dev/null && echo $(PROJECT_PYTHON) || echo python3)
BIN := .venv/bin

# gmic's wheels are for Linux with glibc 2.34 or later, or with musl. Without it, its tests skip.
HAS_GMIC_WHEEL := import sys; from packaging.tags import platform_tags; \
	sys.exit(not any(tag.startswith(("manylinux_2_34_", "musllinux_1_2_")) for tag in platform_tags()))

.PHONY: demo setup test lint check

demo: .venv/.installed-base
	$(BIN)/harness run protocols/demo.yaml

setup: .venv/.installed-exemplar

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: .venv/.installed-base
	$(BIN)/harness check
	$(BIN)/harness check regression --device cpu --junit runs/check.xml

.venv/.installed-base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-dev: .venv/.installed-base
	$(BIN)/pip install --editable ".[dev]"
	touch $@

.venv/.installed-exemplar: .venv/.installed-dev
	@if $(BIN)/python -c '$(HAS_GMIC_WHEEL)'; then $(BIN)/pip install --editable ".[exemplar]"; \
	else echo "gmic has no wheel for this platform, so the exemplar inpainter's tests will skip"; fi
	touch $@
