"""The manual's snippets run, its links lead somewhere, and it names what the code has."""

import ast
import dataclasses
import re
import shlex
import sys

import pytest

import lightning_distinit
from lightning_distinit.options import Options
from tests.support.processes import ROOT, run

README = ROOT / "README.md"
PAGES = {
    path: path.read_text() for path in (README, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))
}
PRELUDE = "from tests.support.model import Witness, loader\nmodel, data = Witness(), loader()\n"


def blocks(language):
    for path, text in PAGES.items():
        if path.name != "parallel.md":  # One script for four ranks, which its own tests run.
            for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)):
                yield pytest.param(block, id=f"{path.stem}-{number}")


@pytest.mark.parametrize("snippet", list(blocks("python")))
def test_a_snippet_runs_as_two_ranks(start, tmp_path, snippet):
    (tmp_path / "snippet.py").write_text(PRELUDE + snippet)
    job = start(command=[tmp_path / "snippet.py"], env={"CUDA_VISIBLE_DEVICES": ""})
    assert job.finish() == [0, 0], job.output
    assert "launcher slurm, 2 ranks" in job.output


@pytest.mark.parametrize("block", [one for one in blocks("console") if "--machine" in one.values[0]])
def test_a_command_prints_what_is_shown(block):
    command, _, shown = block.partition("\n")
    finished = run([sys.executable, "-m", "lightning_distinit", *shlex.split(command)[2:]], cwd=ROOT)
    assert finished.output == shown


def test_links():
    for path, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / name).resolve() if name else path
            assert target.exists(), (path.name, name)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (path.name, name, anchor)
        assert path == README or f"({path.relative_to(ROOT)})" in PAGES[README]


def test_the_reference_has_every_name_and_option():
    reference = PAGES[ROOT / "docs/reference.md"].replace('"', "'")
    assert [name for name in lightning_distinit.__all__ if f"`{name}`" not in reference] == []
    for option in dataclasses.fields(Options):
        assert f"| `{option.name}` | `{option.default!r}` |" in reference


def test_each_message_in_troubleshooting_is_in_the_code():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("lightning_distinit/**/*.py")]
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    said = "\n".join(text for text in texts if isinstance(text, str))
    cells = re.findall(r"^\| (`.*?`) \|", PAGES[ROOT / "docs/troubleshooting.md"], re.MULTILINE)
    parts = [part.strip() for cell in cells for part in re.split(r"`, `|`|\.\.\.", cell)]
    assert len(cells) > 20
    assert [part for part in parts if part not in said] == []
