PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8080
BIN := .venv/bin
READY := .venv/.installed
# Two test files at a time. Each runs whole in one process, so its tests share their servers. A server sets its own threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
CLIENTS := .venv-clients/.installed

.PHONY: install run demo test test-slow test-clients image-test image-bench lint simulate sweep bench tool-round gpu gpu-kit chaos soak handler-bench settings-doc

install: $(READY)

$(READY): pyproject.toml setup.py constraints.txt $(wildcard engine/kernels/cpu/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

run: $(READY)
	$(BIN)/mainstay serve --model-id $(MODEL) --hostname 127.0.0.1 --port $(PORT)

demo: $(READY)
	@$(BIN)/python -m bench.demo

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

$(CLIENTS): tests/clients/requirements.txt
	$(PYTHON) -m venv --clear .venv-clients
	.venv-clients/bin/pip install --quiet --no-deps --no-compile --requirement $<
	touch $@

test-clients: $(READY) $(CLIENTS)
	.venv-clients/bin/pytest --disable-warnings --confcutdir tests/clients tests/clients

image-test: $(READY)
	$(BIN)/pytest tests/image

image-bench: $(READY)
	$(BIN)/python -m bench.image

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile

simulate: $(READY)
	$(BIN)/pytest tests/healing/test_simulation.py tests/engine/core/test_scheduler.py --seeds 10000

sweep: $(READY)
	$(BIN)/python -m tests.engine.models.sweep --write
	$(BIN)/pytest tests/healing/test_families.py tests/engine/vision tests/healing/test_images.py --all-families

bench: $(READY)
	$(BIN)/python -m bench.serving

tool-round: $(READY) $(CLIENTS)
	.venv-clients/bin/python -m bench.tool_round

gpu: $(READY)
	$(BIN)/python -m bench.gpu

gpu-kit: $(READY)
	$(BIN)/python -m bench.gpu.kit .gpu-kit

chaos: $(READY)
	$(BIN)/python -m bench.pauses
	$(BIN)/python -m bench.chaos

soak: $(READY)
	$(BIN)/python -m bench.soak

handler-bench: $(READY)
	$(BIN)/python -m bench.handler

settings-doc: $(READY)
	$(BIN)/python -m mainstay.container.config.settings_doc > docs/settings.md
