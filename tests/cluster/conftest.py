import os
import random
import shlex
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from tests.support.processes import ROOT, run

TESTBED = ROOT / "tests/testbeds/slurm-cluster.sh"
# Read before any test puts the fake scontrol and squeue first.
REAL_SLURM = {"PATH": os.environ["PATH"]}
# Every node of every cluster would bind its first rank to the same real core, and leave the other idle.
UNBOUND = {"SLURM_CPU_BIND": "none", "OMPI_MCA_hwloc_base_binding_policy": "none"}
# Not sbatch --wait, which soon asks only twice a minute.
UNTIL_IDLE = 'while test -n "$(squeue --noheader)"; do sleep 0.3; done'


@dataclass
class Cluster:
    state: Path
    folder: Path
    variables: dict

    def attempt(self, script, timeout=150):
        """Run a shell script on the login host."""
        command = ["bash", TESTBED, self.state, "run", "bash", "-ec", script]
        return run(command, self.variables, cwd=self.folder, timeout=timeout)

    def run(self, script, **options):
        finished = self.attempt(script, **options)
        assert finished.status == 0, finished.output
        return finished.output

    def batch(self, options, script):
        """The shell script that runs ``script`` as a batch job, and passes on its output and status."""
        return self.submit(f"{options} --wrap {shlex.quote(script)}")

    def submit(self, arguments):
        submit = f"job=$(sbatch --parsable --output=batch.%j.out {arguments})"
        return f"{submit}; {UNTIL_IDLE}; cat batch.$job.out; scontrol show job $job | grep -q ExitCode=0:0"


def pytest_collection_modifyitems(config, items):
    """Keep both cores busy: long tests go first, and those that bind to one core are spread out."""

    def time_limit(item):
        marker = item.get_closest_marker("timeout")
        return marker.args[0] if marker else 0

    if config.option.markexpr == "cluster":
        random.Random(0).shuffle(items)
        items.sort(key=time_limit, reverse=True)


@pytest.fixture(scope="session")
def cluster_state(tmp_path_factory):
    state = tmp_path_factory.mktemp("cluster") / "state"
    subprocess.run(["bash", TESTBED, state, "up"], check=True, timeout=180)
    yield state
    subprocess.run(["bash", TESTBED, state, "down"], check=True, timeout=60)


@pytest.fixture
def cluster(cluster_state, tmp_path):
    cluster = Cluster(cluster_state, tmp_path, REAL_SLURM | UNBOUND)
    yield cluster
    cluster.run("scancel --quiet --user=root")


@pytest.fixture
def binding_cluster(cluster):
    """Here Slurm and Open MPI bind ranks to cores, as they do by default."""
    return replace(cluster, variables=REAL_SLURM)
