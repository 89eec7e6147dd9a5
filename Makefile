PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
SEEDS ?=
CHROMIUM ?= $(shell command -v chromium || command -v google-chrome)
GYM_TESTS := tests/rewards/test_reasoning_gym.py
VLLM ?= 0.36.0
VLLM_ENV := .venv-vllm/$(VLLM)
EXPERIMENTS := $(subst _,-,$(basename $(notdir $(filter-out experiments/_%,$(wildcard experiments/*.py)))))

# Tests start over a hundred processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-browser test-reasoning-gym test-processes test-gpu test-vllm lint $(addprefix experiment-,$(EXPERIMENTS))

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable ".[4bit,continuous,deepspeed,lm-eval,tensorboard,dev]"
	touch $@

# reasoning-gym needs pycosat, which has no wheel, so installing it takes a C compiler.
.venv/.all: .venv/.dev
	$(INSTALL) --editable ".[reasoning-gym,wandb]"
	touch $@

demo: .venv/.base
	$(BIN)/rl-dlm demo --overwrite

docs: .venv/.base
	$(BIN)/python docs/make_reference.py

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not processes and not browser" --ignore $(GYM_TESTS)

.venv/chromium/bin/chromium: tests/unpack_chromium.sh | .venv/.base
	tests/unpack_chromium.sh .venv/chromium

test-browser: .venv/.dev $(if $(CHROMIUM),,.venv/chromium/bin/chromium)
	RL_DLM_TEST_BROWSER="$(or $(CHROMIUM),$(CURDIR)/.venv/chromium/bin/chromium)" OMP_NUM_THREADS=1 $(BIN)/pytest tests/analysis/test_report.py -m browser

test-reasoning-gym: .venv/.all
	OMP_NUM_THREADS=1 $(BIN)/pytest $(GYM_TESTS)

test-processes: .venv/.all
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m processes

# Takes the torch that $(PYTHON) has, as in a GPU image, and never installs another over it.
test-gpu:
	if $(PYTHON) -c "import torch" 2>/dev/null; then base=$(PYTHON); else $(MAKE) .venv/.base && base=$(BIN)/python; fi && \
	$$base tests/gpu/make_environment.py .venv-gpu
	PYTHONSAFEPATH=1 .venv-gpu/bin/python -m pytest --numprocesses auto --dist worksteal tests/gpu $(ARGS)

$(VLLM_ENV)/.base: tests/vllm_setup.sh
	tests/vllm_setup.sh $(VLLM_ENV) $(VLLM)
	touch $@

$(VLLM_ENV)/.ready: $(VLLM_ENV)/.base pyproject.toml
	$(VLLM_ENV)/bin/pip install --quiet --no-deps --editable .
	touch $@

test-vllm: .venv/.all $(VLLM_ENV)/.ready
	RL_DLM_TEST_VLLM=$(CURDIR)/$(VLLM_ENV)/bin/vllm $(BIN)/pytest tests/rollout/test_vllm.py

# mypy cannot follow setuptools' package-dir, so it checks a copy in the installed layout.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tree=$$(mktemp -d) && trap 'rm -r $$tree' EXIT && cp -rp rl_dlm $$tree && cp -rp rewards recipes $$tree/rl_dlm && \
	cd $$tree && $(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache rl_dlm

# Each writes runs/NAME/summary.json. ARGS go to its script.
$(addprefix experiment-,$(EXPERIMENTS)): experiment-%: .venv/.all
	$(BIN)/python -m experiments.$(subst -,_,$*) $(if $(SEEDS),--seeds $(SEEDS)) $(ARGS)
