PYTHON ?= python3
VENV ?= .venv
INSTALL = $(VENV)/bin/pip install
EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)

.PHONY: serve test lint

# Flags go in ARGS: make serve ARGS="--model Qwen/Qwen2.5-VL-3B-Instruct --port 9000"
serve: $(VENV)/.installed
	$(VENV)/bin/vlm serve $(ARGS)

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict
	PYTHONPATH=.typing $(VENV)/bin/lint-imports --no-cache --no-logo

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(INSTALL) -c constraints.txt -e ".$(if $(EXTRA),[$(EXTRA)])"
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(INSTALL) -c constraints.txt -e ".[dev$(if $(EXTRA),$(comma)$(EXTRA))]"
	touch $@ $(VENV)/.installed

comma := ,
