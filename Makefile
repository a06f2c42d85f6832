# Each target makes .venv when it needs it. To use an environment of your own: make test PYTHON=python
PYTHON ?= .venv/bin/python
BASE_PYTHON ?= python3
ENVIRONMENT := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)

BROWSER_PACKAGES := chromium fonts-dejavu-core
CLUSTER_PACKAGES := slurmd slurmctld slurm-client slurm-wlm-basic-plugins munge iproute2 openmpi-bin mpich
NUMA_PACKAGES := qemu-system-x86 busybox-static cpio
PLATFORMS ?= .venv-platforms
OLDEST ?= .venv-oldest
OLDEST_TESTS := tests/frontends tests/parallel tests/release tests/ending/test_preemption.py tests/resume \
	tests/trainer/test_sizes.py tests/trainer/test_speed.py tests/trainer/test_teardown.py \
	tests/trainer/test_gpu_waits.py tests/trainer/test_progress_lines.py tests/trainer/test_timers.py

# $(call debian,PACKAGES) installs them unless all are there.
debian = test "$$(dpkg-query -W -f '$${db:Status-Status}\n' $(1) 2>/dev/null | grep -cx installed)" = $(words $(1)) \
	|| { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(1); }

.PHONY: demo test test-slow test-browser test-cluster test-gpu test-numa test-platforms test-oldest test-package bench \
	format lint environments debian-python

demo: $(ENVIRONMENT)
	$(PYTHON) examples/train.py --devices 2

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest --numprocesses 3

test-slow: $(ENVIRONMENT)
	$(PYTHON) -m pytest -m slow --numprocesses 4 --dist worksteal

test-browser: $(ENVIRONMENT)
	@$(call debian,$(BROWSER_PACKAGES))
	$(PYTHON) -m pytest -m browser tests/doctor/test_page.py

test-cluster: $(ENVIRONMENT)
	@test "$$(id -u)" = 0 || { echo "make test-cluster needs root, to install Slurm and make namespaces." >&2; exit 1; }
	@$(call debian,$(CLUSTER_PACKAGES))
	$(PYTHON) -m pytest -m cluster tests/cluster -k 'not slow_link' --numprocesses 4 --maxschedchunk 1
	@# Alone: it compares links' speeds, and other jobs on the same cores slow the healthy ones too.
	$(PYTHON) -m pytest -m cluster tests/cluster -k slow_link

test-gpu: $(ENVIRONMENT)
	$(PYTHON) -m pytest -m gpu

test-numa: $(ENVIRONMENT)
	@$(call debian,$(NUMA_PACKAGES))
	$(PYTHON) -m pytest -m numa

test-platforms: $(PLATFORMS)/installed
	PYTHONDONTWRITEBYTECODE= $(PLATFORMS)/bin/python -B -m pytest -m platforms --numprocesses 2

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest --numprocesses 2 -rfEs $(OLDEST_TESTS)

test-package: $(ENVIRONMENT)
	$(PYTHON) -m pytest -m package

bench: $(ENVIRONMENT)
	$(PYTHON) -m pip install --quiet matplotlib
	$(PYTHON) -m benchmarks.step_time $(OPTIONS)

format: $(ENVIRONMENT)
	$(PYTHON) -m ruff check --fix-only .
	$(PYTHON) -m ruff format .

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as lint; lint(["--no-cache", "--no-logo"])'

debian-python:
	@$(call debian,python3-venv)

environments: $(ENVIRONMENT) $(OLDEST)/installed $(PLATFORMS)/installed

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/pip || $(BASE_PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --requirement constraints.txt --editable '.[dev]'
	touch $@

# $(call overlay,FOLDER,ARGUMENTS) makes an environment that sees the packages of $(PYTHON), and installs more.
define overlay
$(PYTHON) -m venv --clear $(1)
$(PYTHON) -c 'import site; print(*site.getsitepackages(), sep="\n")' \
	> "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
$(1)/bin/python -m pip install --quiet --constraint constraints.txt $(2)
endef

# Apart, because Lightning imports these where it finds them, which changes and slows every test.
$(PLATFORMS)/installed: constraints.txt Makefile | $(ENVIRONMENT)
	$(call overlay,$(PLATFORMS),--no-compile deepspeed 'ray[train]' transformers matplotlib)
	touch $@

# The oldest Python, torch and Lightning that pyproject.toml allows. conda-forge has that torch for CPUs alone,
# while PyPI's build for x86-64 Linux brings gigabytes of CUDA libraries.
$(OLDEST)/installed: pyproject.toml Makefile
	@command -v micromamba >/dev/null \
		|| { echo "make test-oldest needs micromamba on the PATH, to install Python 3.10 and torch 2.6." >&2; exit 1; }
	rm -rf $(OLDEST)
	micromamba create --quiet --yes --prefix $(abspath $(OLDEST)) --override-channels --channel conda-forge \
		python=3.10 'pytorch=2.6.0=cpu_generic*' pip
	$(OLDEST)/bin/python -m pip install --quiet torch==2.6.0 lightning==2.4.0 pytorch-lightning==2.4.0 \
		--editable '.[dev]'
	touch $@
