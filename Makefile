PYTHON ?= python3
BIN := .venv/bin
# Wheels only, so that nothing needs a toolchain. gym is pure Python, and has no wheel.
INSTALL := $(BIN)/uv pip install --quiet --python .venv --system-certs --compile-bytecode \
	--constraint requirements.txt --only-binary :all: --no-binary gym --no-binary simple-rl-jax
EXTRAS := atari box2d dmc gym minari minatar mujoco onnx ray render
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile -rfEs

.PHONY: run install test check test-slow test-slurm test-ray lint soak scores suite suite-quick plants \
	industry offline demonstrations jitter verdicts streams hosts bench bench-quick pace overheads speed

run: .venv/installed
	$(BIN)/simple-rl train --config cartpole --set Eval.episodes=10

.venv/installed: setup.cfg requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.txt uv
	$(INSTALL) --editable .
	touch $@

.venv/with-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@

install: .venv/with-dev
	@for extra in $(EXTRAS); do \
		$(MAKE) --silent .venv/with-$$extra 2> .venv/$$extra.log || \
		echo "Skipping the extra $$extra and its tests: it has no wheel (.venv/$$extra.log)"; \
	done

test: install lint
	$(PYTEST)

check: install lint
	$(PYTEST) $(addprefix tests/,agents/test_arithmetic.py config core data logs/test_reading.py nets storage trainer)

test-slow: install
	$(PYTEST) -m slow

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slurm: .venv/with-dev
	$(BIN)/pytest -m slurm -rs tests/cli/test_slurm.py

test-ray: .venv/with-dev .venv/with-ray
	$(BIN)/pytest -m ray -rs tests/envs/test_ray.py

suite: .venv/with-box2d .venv/with-dmc .venv/with-mujoco
	$(BIN)/python -m scripts.suite $(ARGUMENTS)

suite-quick: .venv/with-dmc .venv/with-mujoco
	$(BIN)/python -m scripts.suite --quick $(ARGUMENTS)

plants: .venv/installed
	$(BIN)/python -m scripts.plants --speed $(ARGUMENTS)

industry: .venv-target-gym/installed
	.venv-target-gym/bin/python -m scripts.industry $(CASES) $(ARGUMENTS)

offline: .venv-target-gym/installed
	.venv-target-gym/bin/python -m scripts.offline $(CASES) $(ARGUMENTS)

demonstrations: .venv-metaworld/installed
	.venv-metaworld/bin/python -m scripts.demonstrations $(CASES) $(ARGUMENTS)

jitter: .venv/installed
	$(BIN)/python -m scripts.jitter

verdicts: .venv/installed
	$(BIN)/python -m scripts.verdicts

streams: .venv/with-ray
	$(BIN)/python -m scripts.streams

hosts: .venv/installed
	$(BIN)/python -m scripts.hosts

soak: .venv/installed
	$(BIN)/python -m scripts.soak

scores: .venv/with-atari .venv/with-minatar .venv/with-mujoco
	$(BIN)/python -m scripts.scores

bench: .venv/installed .venv-peers/installed
	$(BIN)/python -m scripts.race

bench-quick: .venv/installed .venv-peers/installed
	$(BIN)/python -m scripts.race --timed 2 --seeds 2 --our-seeds 2

pace: .venv/with-mujoco .venv-peers/installed
	$(BIN)/python -m scripts.pace $(ARGUMENTS)

overheads: .venv/installed
	$(BIN)/python -m scripts.overheads

speed: .venv/with-atari .venv/with-minatar .venv/with-mujoco
	$(BIN)/python -m scripts.speed

.venv-peers/installed: scripts/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement scripts/peers.txt
	touch $@

# It pins an older Gymnasium but runs on ours, so ours is installed after it.
.venv-target-gym/installed: setup.cfg requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet target-gym==0.6.1
	$(@D)/bin/pip install --quiet --no-warn-conflicts --constraint requirements.txt --editable .
	touch $@

# It needs an older MuJoCo than ours.
.venv-metaworld/installed: setup.cfg requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint requirements.txt --editable .
	$(@D)/bin/pip install --quiet metaworld==3.1.2
	touch $@
