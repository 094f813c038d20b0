PYTHON ?= python3
BIN := .venv/bin
EXTRAS := $(if $(filter x86_64,$(shell uname -m)),[openvino])
# uv makes the environment, and fetches the Python of .python-version where that is missing.
UV := $(or $(shell uv --version > /dev/null 2>&1 && echo uv),.uv/bin/uv)

.PHONY: demo dev test lint gpu-check

# make demo [IMAGES=FOLDER] [OUT=FOLDER]: install without PyTorch, and run infer.
demo: .venv/runtime
	$(if $(IMAGES),,test -d out/samples || $(BIN)/trt-skin samples out/samples)
	$(BIN)/trt-skin infer "$(or $(IMAGES),out/samples)" $(if $(OUT),-o "$(OUT)",-o out/demo --overwrite) --overlays

dev: .venv/dev

test: dev
	$(BIN)/pytest

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# make gpu-check [IMAGES=FOLDER] [OUT=FOLDER] [MODEL=BUNDLE] [ONLY="PART ..."] [LIMIT=SECONDS] [REHEARSE=1]
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(if $(OUT),"$(OUT)") \
		$(if $(IMAGES),--images "$(IMAGES)") $(if $(MODEL),--model "$(MODEL)") \
		$(if $(ONLY),--only $(ONLY)) $(if $(LIMIT),--seconds $(LIMIT)) $(if $(REHEARSE),--rehearse)

.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --target .uv uv

.venv/python: .python-version | $(filter .uv/%,$(UV))
	$(UV) venv --quiet --clear --seed .venv
	touch $@

.venv/runtime: pyproject.toml .venv/python
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable '.$(EXTRAS)'
	touch $@

.venv/dev: pyproject.toml .venv/python
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable '.[dev]'
	touch $@
