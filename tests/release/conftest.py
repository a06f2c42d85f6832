import pytest

from tests.release.job import fake_scontrol


@pytest.fixture
def with_fake_scontrol(tmp_path):
    """The variables for a process that gets Slurm's variables, but must never reach a real Slurm."""
    return fake_scontrol(tmp_path)
