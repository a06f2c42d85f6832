"""Each way to install works outside the checkout, with only the declared dependencies."""

import json
import shutil
import sys

import pytest

from tests.support.processes import ROOT, run

pytestmark = [pytest.mark.package, pytest.mark.timeout(900)]


def succeed(command, cwd):
    finished = run(command, {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}, cwd=cwd, timeout=600)
    assert finished.status == 0, finished.output
    return finished.output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has a new environment, the wheel, the sdist, and a git repository of the sdist's files."""
    folder = tmp_path_factory.mktemp("package")
    succeed([sys.executable, "-m", "build", "--outdir", folder, ROOT], folder)
    succeed([sys.executable, "-m", "venv", "venv"], folder)
    (folder / "source").mkdir()
    succeed(["tar", "--extract", "--file", *folder.glob("*.tar.gz")], folder / "source")
    (source,) = (folder / "source").iterdir()
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message=Import"]):
        succeed(["git", *arguments], source)
    yield folder
    shutil.rmtree(folder / "venv")


@pytest.mark.parametrize("pattern", ["*.whl", "*.tar.gz", "source/*"], ids=["wheel", "sdist", "git"])
def test_it_trains_and_its_commands_answer(folder, tmp_path, pattern):
    (path,) = folder.glob(pattern)
    python, distinit = folder / "venv/bin/python", folder / "venv/bin/distinit"
    succeed([python, "-m", "pip", "uninstall", "--yes", "lightning-distinit"], tmp_path)
    wanted = f"git+{path.as_uri()}" if path.is_dir() else path
    succeed([python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", wanted], tmp_path)
    assert list(folder.glob("venv/lib/*/site-packages/lightning_distinit/py.typed"))

    shutil.copy(ROOT / "examples/train.py", tmp_path)
    output = succeed([python, "train.py", "--devices=2", "--epochs=1"], tmp_path)
    assert "launcher none, 2 ranks" in output and "epoch 0: loss" in output
    assert "guard is off" not in output
    (tmp_path / "machine.json").write_text(succeed([distinit, "topology", "--json"], tmp_path))
    plan = succeed([distinit, "plan", "--machine=machine.json", "--ranks=2", "--json"], tmp_path)
    assert len(json.loads(plan)["ranks"]) == 2
    assert "2 ranks" in succeed([distinit, "doctor", "--ranks=2"], tmp_path)
