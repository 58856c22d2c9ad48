VENV := .venv
BIN := $(VENV)/bin
CASES ?= ../shared/cases

.PHONY: demo test lint cases lock setup

demo: setup  ## Start the example shop in a lab, and show what happens on real packets
	@$(BIN)/python examples/demo.py

test: setup  ## Every test, with a sample of the cases on real packets
	$(BIN)/pytest

lint: setup  ## Style, types, and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

cases: setup  ## Every case in CASES: offline, live, and upstream's once more under mTLS
	$(BIN)/watchword verify $(CASES)
	$(BIN)/watchword verify --live $(CASES)
	$(BIN)/watchword verify --live --mesh audit $(filter-out $(CASES)/story-%,$(wildcard $(CASES)/*/))

lock:  ## Pin the dependencies again; needs uv
	uv pip compile --quiet --no-header --no-annotate --generate-hashes --python-version 3.11 --python-platform linux \
		--extra dev pyproject.toml -o requirements.lock

setup:
	@scripts/setup $(VENV)
