"""What users write: the affinity argument, CPU lists and machine files."""

import json
import pickle
import re

import pytest
from jsonargparse import ArgumentParser

from lightning_distinit.placement.affinity import Affinity, check_affinity
from lightning_distinit.placement.machine_file import read_machine, to_json
from lightning_distinit.ranges import format_ranges, parse_ranges
from tests.placement.machines import RECORDED, path_of

POLARIS = RECORDED["polaris"]


@pytest.mark.parametrize(
    ("value", "checked"),
    [
        ("exclusive", "exclusive"),
        ("node", "node"),
        (None, None),
        (["0-2,8", [4, 3, 3], {5}, range(6, 8)], ((0, 1, 2, 8), (3, 4), (5,), (6, 7))),
    ],
)
def test_an_affinity_gets_one_form_that_can_be_hashed_pickled_and_checked_again(value, checked):
    assert {check_affinity(value)} == {checked}
    assert check_affinity(pickle.loads(pickle.dumps(check_affinity(value)))) == checked


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("socket", "affinity='socket' is not a choice. Pass 'exclusive', 'node', None"),
        (False, "affinity=False is not a choice"),
        ([], "affinity=[] is not a choice"),
        ({0: [1]}, "affinity={0: [1]} is not a choice"),
        ([0, 1], "affinity[0] is 0, which is not a set of CPUs"),
        ([[0], []], "affinity[1] is [], which is not a set of CPUs"),
        ([[0], [-1]], "affinity[1] holds -1, which is not a CPU"),
        ([[1.0]], "affinity[0] holds 1.0"),
        ([[True]], "affinity[0] holds True"),
        ([range(10**12)], "affinity[0] holds 16384"),
        (["0-3;8"], "affinity[0] is '0-3;8', which is not a CPU list"),
        (["7-4"], "affinity[0] has the backward range 7-4. Write 4-7."),
        (["0-99999999999"], "affinity[0] names CPU 99999999999"),
    ],
)
def test_a_wrong_affinity_is_named(value, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        check_affinity(value)


@pytest.mark.parametrize(
    ("text", "checked"),
    [("node", "node"), ("null", None), ("[0-1, '2,4', [5, 6]]", ((0, 1), (2, 4), (5, 6)))],
)
def test_the_type_can_be_read_from_yaml(text, checked):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--affinity", type=Affinity)
    assert check_affinity(parser.parse_string(f"affinity: {text}").affinity) == checked


def test_cpu_lists_may_be_unsorted_overlapping_and_spaced():
    assert format_ranges(parse_ranges(" 8, 2-5,0 - 3,4\n", "cpus")) == "0-5,8"
    assert parse_ranges(",".join(["0-16383"] * 20_000), "cpus") == set(range(16384))


@pytest.mark.parametrize("name", RECORDED)
def test_a_machine_is_written_as_it_was_read(name):
    assert json.loads(to_json(read_machine(path_of(name)))) == {"version": 1, **RECORDED[name]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_by_windows_reads_the_same(encoding, tmp_path):
    text = path_of("polaris").read_text().replace('"name"', '"note": "café", "name"')
    (tmp_path / "machine.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_machine(tmp_path / "machine.json") == read_machine(path_of("polaris"))


def test_optional_fields_may_be_missing_or_null(tmp_path):
    required = {name: POLARIS[name] for name in ("cores", "packages", "numa", "gpus")}
    (tmp_path / "machine.json").write_text(json.dumps(required | {"version": None, "name": None}))
    assert read_machine(tmp_path / "machine.json").gpus == read_machine(path_of("polaris")).gpus


def with_gpu(**fields):
    return {"gpus": [POLARIS["gpus"][0], POLARIS["gpus"][1] | fields]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version is 2, but must be 1"),
        ({"cores": []}, "cores is [], but must be a list of each core's CPUs"),
        ({"cores": 64}, "cores is 64, but must be a list"),
        ({"cores": [[0], [1.5]]}, "cores[1] is [1.5], but must be CPUs"),
        ({"cores": [[0], [10**30]]}, "cores[1] is"),
        ({"cores": [[0, 1], [1]]}, "CPU 1 is in both cores[0] and cores[1]"),
        ({"cores": [[cpu] for cpu in range(20_000)]}, "cores has 20000 entries"),
        ({"packages": ["0-4000000000"]}, "packages[0] names CPU 4000000000"),
        ({"packages": ["0-64"]}, "packages[0] names CPU 64, which is not in cores"),
        ({"packages": ["0-31", "32-63"]}, "no entry of packages holds all of cores[0], CPUs 0,32"),
        ({"numa": {"0": "0-7,32-39"}}, "no entry of numa holds all of cores[8]"),
        ({"numa": {"zero": "0-63"}}, "numa has the key 'zero'"),
        ({"numa": ["0-63"]}, 'numa is ["0-63"], but must be a JSON object'),
        ({"l3": ["0-3", "x"]}, "l3[1] is 'x', which is not a CPU list"),
        ({"distances": {"0": [10]}}, 'distances["0"] is [10], but must be a list of 4'),
        ({"distances": {"9": []}}, "distances has a row for node 9"),
        ({"gpus": [{"pci": "0000:07:00.0"}]}, "gpus[0] lacks numa and cpus"),
        ({"name": 7}, "name is 7, but must be a string"),
        (with_gpu(numa=9), "gpus[1].numa is 9, but must be -1 or one of the nodes 0-3"),
        (with_gpu(pci="46"), 'gpus[1].pci is "46", but must be a PCI id'),
        (with_gpu(pci="00000000:07:00.0"), "gpus[1].pci is 0000:07:00.0, which an earlier GPU has"),
        (with_gpu(cpus=None), "gpus[1].cpus is null"),
    ],
)
def test_a_wrong_field_is_named(change, message, tmp_path):
    (tmp_path / "machine.json").write_text(json.dumps(POLARIS | change))
    with pytest.raises(ValueError, match=re.escape(f"machine.json: {message}")):
        read_machine(tmp_path / "machine.json")


def test_gpus_whose_cpus_overlap_in_every_way_are_refused(tmp_path):
    machine = RECORDED["dgx2h"]
    gpus = [
        gpu | {"cpus": [cpu for cpu in range(96) if cpu >> bit & 1]}
        for bit, gpu in enumerate(machine["gpus"])
    ]
    (tmp_path / "machine.json").write_text(json.dumps(machine | {"gpus": gpus}))
    with pytest.raises(ValueError, match=r"gpus\[6\].cpus and those before it cut the CPUs into 96 groups"):
        read_machine(tmp_path / "machine.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON at line 1"),
        ('{\n"cores": [[0]],\n]', "not JSON at line 3"),
        ("[]", "the file is [], but must be a JSON object"),
        ('{"cores": [[0]], "numa": {}}', "the file lacks packages and gpus"),
        ('{"numa": {"0": "0", "0": "1"}}', "the key '0' appears twice"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
        pytest.param('{"name": "", "cores": [' + "[0]," * 600_000, "2 MiB, and cores has", id="huge"),
    ],
)
def test_a_file_that_is_no_machine_says_why(text, message, tmp_path):
    (tmp_path / "machine.json").write_text(text)
    with pytest.raises(ValueError, match=re.escape(message)):
        read_machine(tmp_path / "machine.json")
