import os
import signal
import uuid

import pytest
from hypothesis import settings

import tests.support.site.sitecustomize  # noqa: F401  (pytest's own workers gain as much from it.)
from lightning_distinit import session
from tests.ending.job import Job
from tests.support.processes import TAG, clean_environment, is_launch_variable, path_with_fake_slurm
from tests.support.zygote import Zygote

# A shell's background job ignores Ctrl-C, and every process of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.jobs", "tests.frontends.checks")


@pytest.fixture(autouse=True)
def outside_any_launch(monkeypatch):
    """The tests may themselves run in a Slurm job. Also fails a test that leaks a launch's variables."""
    for name in filter(is_launch_variable, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", path_with_fake_slurm())
    yield
    monkeypatch.undo()
    assert "DISTINIT_EXPORTED" not in os.environ
    session.current().close()


@pytest.fixture(scope="session")
def zygote():
    tag = {TAG: uuid.uuid4().hex}
    zygote = Zygote(clean_environment(**tag))
    zygote.tag = tag
    yield zygote
    zygote.close()


@pytest.fixture
def start(zygote, tmp_path):
    """Starts a job of ``scenario.py``. Whatever is left of it after the test is killed."""
    jobs = []

    def start(*arguments, **options):
        jobs.append(Job(zygote, tmp_path, *arguments, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
