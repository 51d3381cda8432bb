# Needs only Python 3.10 or newer. Each target sets up what it uses.
PYTHON ?= python3
INSTALL := $(PYTHON) requirements/install.py
BIN := .venv/bin
DEMO := otel-ml-runs/demo
BENCHMARKS := summarize marking markers dumping saving reading soak volume startup keras_overhead xgboost_overhead \
	reporting comparing components pipelines many_tensors checking evidence showing sizing
FLOOR_TESTS := $(addprefix tests/,backends cli collections_ diagnosis exporters recording settings store telemetry \
	testing_/test_capture.py adapters/plugins/test_loading.py adapters/plugins/test_interface.py)

# The set-up is redone when one of these changes.
SET_UP := $(wildcard requirements/*.* otel_ml/*/*.c otel_ml/*/*.h) pyproject.toml hatch_build.py otel_ml_startup.pth

.PHONY: demo test test-all test-floor test-estimator test-mxnet test-deeppavlov test-install lint tools \
	optional-tools backends bench bench-peers bench-gpu
.NOTPARALLEL:

demo: .venv/demo.stamp
	OTEL_ML_ENABLED=true OTEL_ML_OUT_DIR=$(DEMO) $(BIN)/python examples/digits.py
	$(BIN)/otel-ml show $(DEMO)

test: .venv/dev.stamp optional-tools
	$(BIN)/python -m pytest -n 2

# The tests that need no framework, on the oldest Python, OpenTelemetry and NumPy that are supported.
test-floor: .venv-floor/floor.stamp optional-tools
	.venv-floor/bin/python -m pytest -n 2 $(FLOOR_TESTS)

# These frameworks cannot share an environment with the rest.
test-estimator test-mxnet test-deeppavlov: test-%: .venv-%/own.stamp optional-tools
	.venv-$*/bin/python -m pytest tests/legacy/$*_

# Installs otel-ml as users do, into new environments, and uses it there.
test-install: .venv/dev.stamp
	$(BIN)/python -m pytest -n 2 tests/install

test-all: test test-floor test-estimator test-mxnet test-deeppavlov test-install

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.stamp .venv-estimator/own.stamp .venv-mxnet/own.stamp .venv-deeppavlov/own.stamp tools
	for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py || exit; done
	for name in estimator mxnet; do .venv-$$name/bin/python benchmarks/legacy_overhead.py $$name || exit; done
	.venv-deeppavlov/bin/python benchmarks/pipelines.py deeppavlov
	runs=$$(mktemp -d) && trap 'rm -r "$$runs"' EXIT && \
		for action in record score; do $(BIN)/python -m benchmarks.accuracy $$action held-out "$$runs" || exit; done

# otel-ml beside its peers, which it installs in .venv-peers. About half an hour.
bench-peers: .venv/dev.stamp tools
	$(BIN)/python benchmarks/overhead.py --plot docs/images/overhead.png

# The GPU checks and benchmark. It installs nothing: it uses .venv if that has been set up, or else $(PYTHON).
bench-gpu:
	$(if $(wildcard .venv/dev.stamp),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu

# Jaeger, Prometheus and a Collector on loopback, until Ctrl-C.
backends:
	@$(INSTALL) tools jaeger prometheus
	@$(INSTALL) tools jaeger_ui || echo "Jaeger will have its API, but no web pages."
	@$(PYTHON) exporters/backends/serve.py

# Real smdebug, an S3 server, Jaeger, Prometheus and a browser, in the user's cache folder.
tools:
	@$(INSTALL) tools smdebug seaweedfs jaeger prometheus chromium

# Those that install within a minute.
optional-tools:
	@$(INSTALL) tools smdebug seaweedfs || { test -z "$$CI" && echo "The tests that need it will be skipped."; }

.venv/%.stamp: $(SET_UP)
	$(INSTALL) environment .venv requirements/$*.txt
	@touch $@

.venv-floor/floor.stamp: $(SET_UP)
	$(INSTALL) environment .venv-floor requirements/floor.txt --prefer 3.10
	@touch $@

.PRECIOUS: .venv-%/own.stamp
.venv-%/own.stamp: $(SET_UP)
	$(INSTALL) environment .venv-$* requirements/$*.txt --prefer 3.11
	@touch $@
