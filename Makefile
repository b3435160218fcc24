PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint wheel-check

# The backward pass of ResNet-50's layer3 3x3 convolution, with numbers; then its whole step.
demo: .venv/.core
	$(BIN)/npusim run ConvolutionBackward 8x256x14x14 8x256x14x14 256x256x3x3 \
		--arg padding=1 --numbers --out out/demo
	$(BIN)/npusim run resnet50 --batch 32 --step

# Nothing is compiled on installing, so the tests' many processes share what the first compiles.
test: .venv/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: .venv/.dev
	.ci/check-install wheel

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@ .venv/.core
