PYTHON ?= python3
BIN := .venv/bin
# A prefix for the commands that start Ray or MLflow, such as a wrapper that takes the network away.
RUN ?=
# The tests start many processes, which would each compile raytrain anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-gpu lint bench bench-gpu bench-parts drills

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(RUN) $(BIN)/raytrain train demo --workers 2 cluster.gpus_per_worker=0

test: install
	$(RUN) $(BIN)/pytest -m 'not slow'

test-slow: install
	$(RUN) $(BIN)/pytest -m slow

test-gpu: install
	$(BIN)/pytest -m cuda

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA is a folder that holds market1501/, kitti_road/, kitti_object/, oxford_affine/ and ucf101/.
DATA ?= data
bench: install
	$(RUN) $(BIN)/python -m benchmarks.table $(DATA)

bench-gpu: install
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/python -m benchmarks.gpu_workers

bench-parts: install
	$(RUN) $(BIN)/python -m benchmarks.batches $(DATA)/market1501
	$(RUN) $(BIN)/python -m benchmarks.mining_step $(DATA)/market1501
	$(RUN) $(BIN)/python -m benchmarks.sweeps
	$(RUN) $(BIN)/python -m benchmarks.scale
	$(RUN) $(BIN)/python -m benchmarks.init_speed
	$(RUN) $(BIN)/python -m benchmarks.multinet $(DATA)
	$(RUN) $(BIN)/python -m benchmarks.shared_inputs $(DATA) speed
	$(RUN) $(BIN)/python -m benchmarks.predicting $(DATA)/market1501
	$(RUN) $(BIN)/python -m benchmarks.lanes
	$(RUN) $(BIN)/python -m benchmarks.features $(DATA)
	$(RUN) $(BIN)/python -m benchmarks.clips $(DATA)/ucf101

# As root, on Linux: each drill makes network namespaces of its own.
drills: install
	$(BIN)/python -m drills.autoscaling
	$(BIN)/python -m drills.faults
	$(BIN)/python -m drills.jobs
	$(BIN)/python -m drills.outage
