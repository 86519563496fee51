PYTHON ?= python3
BIN := .venv/bin
# Tests start Python hundreds of times, and it must keep what it has compiled.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test slow-tests versions golden schema lint benchmarks overhead traces faults attaching model programs tuning servers \
	gpu gpu-rehearsal

demo: .venv/demo
	$(BIN)/whyidle demo

# Four workers, since many tests wait for a clock.
test: .venv/dev
	$(BIN)/pytest -n 4 --dist worksteal

slow-tests: .venv/dev .venv/deepspeed
	$(BIN)/python -m pip install 'ray[train]'
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# The probe's tests on the oldest Python and torch that whyidle supports, and on the newest.
PROBE_TESTS := tests/analysis/steps/test_accounting.py tests/analysis/steps/test_steps.py \
	tests/api/test_api.py tests/launch/test_launchers.py tests/launch/test_mishaps.py \
	tests/probe/test_device_clock.py tests/probe/test_failing_hooks.py tests/probe/test_fork_warning.py \
	tests/probe/test_harmless.py tests/probe/test_model_sampling.py tests/probe/test_process_groups.py \
	tests/probe/test_profile.py tests/probe/test_quick_paths.py tests/probe/test_sampled_events.py \
	tests/probe/test_sampling_limits.py tests/probe/test_wrapped_errors.py \
	tests/rules/device/test_device_causes.py tests/rules/frameworks/test_sharding.py \
	tests/rules/input/test_loader_causes.py tests/rules/ranks/test_real_pipelines.py \
	tests/rules/ranks/test_stragglers.py tests/rules/stops/test_hangs.py tests/rules/test_over_time.py \
	tests/rules/test_residual_causes.py tests/rules/test_settings.py tests/tune/test_trial_files.py
TEST_NEEDS := --editable . accelerate safetensors tokenizers hypothesis ipython pytest pytest-xdist setuptools tqdm

versions: .venv/oldest/installed .venv/newest/installed
	status=0; for each in oldest newest; do \
		.venv/$$each/bin/python -m pytest -n 2 --dist worksteal -m 'not slow' $(PROBE_TESTS) || status=1; \
	done; exit $$status

golden: .venv/dev
	WHYIDLE_WRITE_GOLDEN=1 $(BIN)/pytest tests/test_golden.py

schema: .venv/dev
	$(BIN)/python tests/support/schema.py > docs/summary.schema.json

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

benchmarks: .venv/dev
	$(BIN)/python benchmarks/stopwatch_agreement.py
	$(BIN)/python benchmarks/generation_agreement.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/long_run.py --real
	$(BIN)/python benchmarks/gate.py
	$(BIN)/python benchmarks/history.py

overhead: .venv/dev .venv/peers/installed
	$(BIN)/python benchmarks/overhead.py --peers .venv/peers/bin

traces: .venv/dev .venv/hta/installed
	$(BIN)/python benchmarks/live_agreement.py
	$(BIN)/python benchmarks/trace_speed.py --peer .venv/hta/bin/python
	$(BIN)/python benchmarks/long_logs.py --peer .venv/hta/bin/python

faults: .venv/deepspeed .venv/peers/deepspeed
	$(BIN)/python benchmarks/faults/run.py --peers .venv/peers/bin

attaching: .venv/dev
	$(BIN)/python benchmarks/faults/attaching.py

model: .venv/dev .venv/peers/installed
	$(BIN)/python benchmarks/model/flops.py --peers .venv/peers/bin
	$(BIN)/python benchmarks/model/gains.py

programs: .venv/programs/installed
	.venv/programs/bin/python benchmarks/programs/run.py

tuning: .venv/dev .venv/peers/installed
	$(BIN)/python benchmarks/faults/tuning.py --peers .venv/peers/bin

servers: .venv/dev .venv/llama/bin/llama-server .venv/vllm/installed
	$(BIN)/pytest -m '' tests/watch/test_llama_server.py tests/rules/serving/test_vllm_server.py

# Every check that needs a GPU. It installs nothing and uses no network.
# STAGES= and JOBS= pick some, and RESULTS= is the folder that takes what it finds.
gpu:
	$(PYTHON) benchmarks/gpu/run.py $(FLAGS)

gpu-rehearsal: .venv/dev
	$(BIN)/python benchmarks/gpu/rehearse.py

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/peers/installed: | $(BIN)/python
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install torch==2.13.0 pillow traceml-ai==0.5.0 train-doctor==0.2.0 trainmeter==0.0.7
	touch $@

# DeepSpeed, with none of its kernels built. Its set-up imports the torch that is installed.
FOR_THE_CPU := DS_BUILD_OPS=0 DS_ACCELERATOR=cpu
DEEPSPEED := --no-deps --no-build-isolation deepspeed
DEEPSPEED_NEEDS := einops hjson msgpack ninja numpy psutil py-cpuinfo pydantic setuptools tqdm

.venv/deepspeed: .venv/dev
	$(BIN)/python -m pip install $(DEEPSPEED_NEEDS)
	$(FOR_THE_CPU) $(BIN)/python -m pip install $(DEEPSPEED)
	touch $@

.venv/peers/deepspeed: .venv/peers/installed
	$(@D)/bin/pip install $(DEEPSPEED_NEEDS)
	$(FOR_THE_CPU) $(@D)/bin/pip install $(DEEPSPEED)
	touch $@

.venv/programs/installed: benchmarks/programs/requirements.txt | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --editable . --requirement $<
	touch $@

.venv/vllm/installed: tests/support/vllm_stand_in/requirements.txt | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --requirement $<
	$(@D)/bin/pip install --no-deps vllm==0.36.0 xgrammar==0.2.9 compressed-tensors==0.20.1
	touch $@

.venv/llama/bin/llama-server: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/llama -c conda-forge 'llama.cpp=*=cpu*'

.venv/oldest/installed: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(abspath $(@D)) -c conda-forge \
		python=3.10 'pytorch=2.4.*=cpu*' numpy=1.23 uv
	$(@D)/bin/uv pip install --python $(@D)/bin/python $(TEST_NEEDS)
	touch $@

.venv/newest/installed: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(abspath $(@D)) -c conda-forge python uv
	$(@D)/bin/uv pip install --python $(@D)/bin/python torch $(TEST_NEEDS)
	touch $@

.venv/hta/installed: | $(BIN)/python
	$(PYTHON) -m venv .venv/hta
	.venv/hta/bin/pip install HolisticTraceAnalysis==0.5.0 'pandas<3'
	touch $@

.venv/demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[demo]'
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --editable '.[dev]'
	touch $@
