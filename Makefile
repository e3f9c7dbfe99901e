PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install test lint test-slurm soak scores bench bench-quick overheads speed

run: install
	$(BIN)/simple-rl train --config cartpole

install: .venv/installed

.venv/installed: setup.cfg requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.txt --editable '.[atari,box2d,dmc,gym,minari,minatar,mujoco,onnx,ray,render,dev]'
	touch $@

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slurm: install
	$(BIN)/pytest -m slurm -rs tests/cli/test_slurm.py

soak: install
	$(BIN)/python -m scripts.soak

scores: install
	$(BIN)/python -m scripts.scores

bench: install .venv-peers/installed
	$(BIN)/python -m scripts.race

bench-quick: install .venv-peers/installed
	$(BIN)/python -m scripts.race --timed 2 --seeds 2 --our-seeds 2

overheads: install
	$(BIN)/python -m scripts.overheads

speed: install
	$(BIN)/python -m scripts.speed

.venv-peers/installed: scripts/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement scripts/peers.txt
	touch $@
