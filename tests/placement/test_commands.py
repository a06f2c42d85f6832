"""``distinit plan`` and ``distinit topology``."""

import json
import re
import shlex

import pytest

from lightning_distinit.cli import main
from lightning_distinit.placement.cpus import current_cpus
from lightning_distinit.placement.machine_file import read_machine
from tests.placement.machines import RECORDED, cpu_set, path_of
from tests.placement.rules import broken_rules
from tests.support import without_torch
from tests.support.processes import ROOT, run
from tests.support.scripts import python


@pytest.fixture
def distinit(capsys):
    def distinit(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return distinit


def test_the_json_plan_has_the_chosen_gpus_in_order_and_keeps_the_rules(distinit):
    document, cpus = RECORDED["dgx-a100"], "0-63,128-191"
    output = distinit("plan", "--machine", path_of("dgx-a100"), "--gpus", "2,0,0", "--cpus", cpus, "--json")
    ranks = json.loads(output.out)["ranks"]
    assert [list(rank) for rank in ranks] == [["local_rank", "gpu", "cpus", "numa"]] * 3
    assert [(rank["local_rank"], rank["gpu"]) for rank in ranks] == [
        (0, "0000:47:00.0"),
        (1, "0000:07:00.0"),
        (2, "0000:07:00.0"),
    ]
    assert not broken_rules(document, [2, 0, 0], cpu_set(cpus), [(r["cpus"], r["numa"]) for r in ranks])
    assert not output.err


def test_a_warning_goes_to_stderr_and_the_plan_is_still_printed(distinit):
    output = distinit("plan", "--machine", path_of("pascal-one-sided"), "--cpus", "18-21", "--json")
    assert [rank["cpus"] for rank in json.loads(output.out)["ranks"]] == [[18, 19], [20, 21]]
    assert "--gres-flags=enforce-binding" in output.err


def test_this_machine_plans_the_same_live_and_from_its_file(distinit, tmp_path):
    (tmp_path / "here.json").write_text(distinit("topology", "--json").out)
    cpus = ",".join(map(str, current_cpus() or read_machine(tmp_path / "here.json").cpus))
    live = distinit("plan", "--ranks", 3, "--json").out
    assert (
        distinit("plan", "--ranks", 3, "--json", "--machine", tmp_path / "here.json", "--cpus", cpus).out
        == live
    )
    assert [rank["gpu"] for rank in json.loads(live)["ranks"]] == [None] * 3


@pytest.mark.parametrize("name", RECORDED)
def test_the_pictures_have_one_mark_for_each_core_and_fit_a_terminal(name, distinit):
    for command in "topology", "plan":
        text = distinit(command, "--machine", path_of(name)).out
        picture = re.sub(r"(socket|node) [\d-]+|CPUs.*|memory only:", "", text.split("\n\n")[1])
        assert len("".join(picture.split())) == len(RECORDED[name]["cores"])
        assert text.isascii()
        assert max(map(len, text.splitlines())) <= 100


def test_the_picture_marks_shared_and_forbidden_cores(distinit):
    text = distinit("plan", "--machine", path_of("polaris"), "--ranks", 3, "--cpus", "0-1").out
    assert re.search(r"node 0  \*\*:: ::::", text)
    assert "'*' several ranks; ':' not allowed" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpus 0,4", "--gpus names '4', but this machine's GPUs are numbered 0 to 3"),
        ("--gpus=-1", "--gpus names '-1'"),
        ("--gpus 0,,1", "--gpus names ''"),
        ("--gpus 0,1 --ranks 3", "--gpus lists 2 ranks, but --ranks is 3"),
        ("--ranks 0", "--ranks is 0. Give a number from 1"),
        ("--ranks 1000000000", "--ranks is 1000000000"),
        ("--cpus 60-70", "--cpus names CPU 64-70. Choose among this machine's: 0-63"),
        ("--cpus ''", "--cpus names no CPU"),
        ("--cpus all", "--cpus is 'all', which is not a CPU list"),
        ("--machine missing.json", "Can't read the machine file missing.json"),
    ],
)
def test_a_wrong_option_is_named(arguments, message, distinit):
    output = distinit("plan", "--machine", path_of("polaris"), *shlex.split(arguments), status=2)
    assert message in output.err
    assert not output.out


def test_too_many_ranks_for_so_many_cpus_are_refused(distinit):
    arguments = "plan", "--machine", path_of("gh200-quad"), "--ranks", 4096
    assert "4096 ranks on 288 CPUs are too many to plan" in distinit(*arguments, status=2).err
    distinit(*arguments, "--cpus", "0-1")


def test_neither_command_imports_torch():
    finished = run(python(without_torch.draw_the_machine_and_a_plan))
    assert finished.status == 0, finished.output


def test_the_pictures_in_the_docs_are_real_output(distinit, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/placement.md").read_text()
    examples = re.findall(r"```console\n\$ distinit (.*?)\n(.*?)```", page, re.DOTALL)
    assert any("dgx-a100" in command for command, _ in examples)
    for command, shown in examples:
        assert distinit(*shlex.split(command)).out == shown


def test_the_example_machine_in_the_docs_can_be_planned(distinit, tmp_path):
    page = (ROOT / "docs/machine-format.md").read_text()
    (tmp_path / "machine.json").write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    assert (
        len(json.loads(distinit("plan", "--machine", tmp_path / "machine.json", "--json").out)["ranks"]) == 2
    )
