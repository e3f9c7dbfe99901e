PYTHON ?= python3
BIN := .venv/bin
# The arithmetic, the formats and one tiny run. `make test` has the rest.
QUICK_TESTS := tests/config tests/data tests/storage tests/process tests/networks tests/envs/test_codec.py \
	tests/envs/test_making.py tests/logs/test_reading.py tests/learners/test_arithmetic.py \
	tests/training/test_trainer.py tests/released/test_surface.py::test_nothing_public_has_gone_or_changed \
	tests/pipeline/test_resume.py::test_an_extended_run_equals_one_that_asked_for_more

.PHONY: run install test check lint test-slurm test-ray soak scores suite suite-quick plants verdicts streams bench bench-quick pace overheads speed

run: install
	$(BIN)/simple-rl train --config cartpole

install: .venv/installed

.venv/installed: setup.cfg requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.txt --editable '.[atari,box2d,dmc,gym,minari,minatar,mujoco,onnx,ray,render,dev]'
	touch $@

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

check: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(QUICK_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slurm: install
	$(BIN)/pytest -m slurm -rs tests/cli/test_slurm.py

test-ray: install
	$(BIN)/pytest -m ray -rs tests/envs/test_ray.py

suite: install
	$(BIN)/python -m scripts.suite $(ARGUMENTS)

suite-quick: install
	$(BIN)/python -m scripts.suite --quick $(ARGUMENTS)

plants: install
	$(BIN)/python -m scripts.plants --speed $(ARGUMENTS)

verdicts: install
	$(BIN)/python -m scripts.verdicts

streams: install
	$(BIN)/python -m scripts.streams

soak: install
	$(BIN)/python -m scripts.soak

scores: install
	$(BIN)/python -m scripts.scores

bench: install .venv-peers/installed
	$(BIN)/python -m scripts.race

bench-quick: install .venv-peers/installed
	$(BIN)/python -m scripts.race --timed 2 --seeds 2 --our-seeds 2

pace: install .venv-peers/installed
	$(BIN)/python -m scripts.pace $(ARGUMENTS)

overheads: install
	$(BIN)/python -m scripts.overheads

speed: install
	$(BIN)/python -m scripts.speed

.venv-peers/installed: scripts/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement scripts/peers.txt
	touch $@
