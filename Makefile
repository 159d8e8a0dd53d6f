# h5py has no wheels for a later Python yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-setup lint setup opengl cluster pretrained gallery

demo: setup
	$(BIN)/simgnn demo

test: test-setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal

test-setup: setup
	OMP_NUM_THREADS=1 $(BIN)/python tests/compile_kernels.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed opengl
	$(BIN)/simgnn compile

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps lasso-python
	touch $@

# Drawing with no display needs EGL or OSMesa on Linux. Only root gets it installed unasked.
opengl:
	@if [ "$$(uname)" = Linux ] && ! /sbin/ldconfig -p | grep -Eq 'libEGL_|libOSMesa'; then \
		if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
			apt-get update -qq && apt-get install -y -qq libegl1 libgl1 libgl1-mesa-dri; \
		else \
			echo "Pictures need EGL. On Debian or Ubuntu: sudo apt-get install libegl1 libgl1-mesa-dri"; \
		fi; \
	fi

# The second neighbour backend has no wheels: it needs a C++ compiler and about ten minutes.
cluster: .venv/installed
	$(PIP) setuptools wheel
	$(PIP) --no-build-isolation torch-cluster

# The simulators that ship in the wheel: a quarter of an hour each.
pretrained: setup
	for scene in water sand cylinder-flow flag; do \
		$(BIN)/simgnn generate $$scene -o runs/pretrained/$$scene.h5 && \
		$(BIN)/simgnn train runs/pretrained/$$scene.h5 -o runs/pretrained/$$scene --minutes 15 && \
		mkdir -p simgnn/pretrained/$$scene && \
		(cd runs/pretrained/$$scene && cp *.json log.csv weights.safetensors $(CURDIR)/simgnn/pretrained/$$scene) \
		|| exit 1; \
	done

gallery: setup
	for picture in water.gif sand.gif cylinder-flow.png flag.png; do \
		scene=$${picture%.*} && \
		$(BIN)/simgnn generate $$scene -o runs/gallery/$$scene.h5 --trajectories 1 && \
		$(BIN)/simgnn rollout $$scene runs/gallery/$$scene.h5 -o runs/gallery/$$scene-learned.h5 && \
		$(BIN)/simgnn render runs/gallery/$$scene-learned.h5 -o rollouts/gallery/$$picture \
			--set width=640 --set stride=3 --set fps=15 \
		|| exit 1; \
	done
