"""The three forms of the report, and what stays out of them."""

import json
import re

import pytest

from lightning_distinit.doctor import privacy, wording
from lightning_distinit.doctor.diagnosis import diagnose
from lightning_distinit.doctor.records import Record
from lightning_distinit.doctor.render import html_report, json_report, text_report
from tests.doctor.simulated import HOSTILE, changed, healthy, troubled
from tests.support.processes import ROOT


def test_the_text_for_1024_ranks_is_short_and_draws_each_kind_of_node_once():
    report = text_report.render(diagnose(troubled()))
    assert len(report.splitlines()) < 120
    assert report.count("One mark for each core") == 2
    assert "gpu[121-128]: 2 sockets" in report
    assert report.endswith("Training would work: 3 warnings.")


def test_the_text_stays_short_when_every_node_differs():
    records = healthy(["dgx-a100"] * 128)
    for node in range(128):
        variables = {f"NCCL_SETTING_{node}": "1", "NCCL_ALGO": str(node)}
        changes = {"cpus": str(node), "variables": variables, "versions": {"torch": str(node)}}
        records = changed(records, [8 * node], notices=[f"Notice {node}."], **changes)
    lines = text_report.render(diagnose(records)).splitlines()
    assert len(lines) < 250
    assert max(map(len, lines)) <= 110


def test_no_name_or_value_can_control_a_terminal_or_forge_a_line():
    strings = ("host", "error", "reason", "address", "model", "network", "launcher", "backend", "device")
    mappings = ("launch_variables", "variables", "versions")
    changes = dict.fromkeys(strings, HOSTILE) | {name: {HOSTILE: HOSTILE + "\udcff"} for name in mappings}
    records = changed(healthy(["polaris"] * 2), range(4), notices=[HOSTILE], infiniband=[HOSTILE], **changes)
    for render in (text_report.render, html_report.render, json_report.render):
        lines = render(diagnose(records)).split("\n")
        assert all(line.isprintable() and not line.startswith("ERROR forged") for line in lines)
    assert r"\x1b[2J" in text_report.render(diagnose(records))
    assert "<script" not in html_report.render(diagnose(records))


def test_every_field_of_the_json_is_documented():
    report = json.loads(json_report.render(diagnose(troubled())))
    manual = (ROOT / "docs/doctor.md").read_text()
    names = {*report, *report["findings"][0], *report["machines"][0], *report["ranks"][0]}
    assert [name for name in names if f"`{name}`" not in manual] == []
    assert [len(kind["hosts"]) for kind in report["machines"]] == [120, 8]


def test_only_the_collectives_own_harmless_settings_are_shown():
    shown = {"NCCL_SOCKET_IFNAME": "^lo,docker", "NCCL_IB_PKEY": "0x8001", "NCCL_BRAND_NEW": "16"}
    hidden = {
        "NCCL_VENDOR_THING": "swordfish",
        "NCCL_TOPO_FILE": "https://me:swordfish@localhost/topo.xml",
        "NCCL_NET": "hf_" + "swordfish" * 4,
    }
    left_out = {"HF_TOKEN": "swordfish", "HOME": "/home", "NCCL_API_KEY": "123", "NCCL_HOSTID": "a"}
    variables = privacy.collective_variables(shown | hidden | left_out)
    assert "swordfish" not in str(variables)
    other = privacy.collective_variables(shown | hidden | {"NCCL_VENDOR_THING": "marlin"})
    records = [Record(rank, 2, "a", stage="done", variables=v) for rank, v in enumerate((variables, other))]
    diagnosis = diagnose(records)
    assert diagnosis.records[0].variables == shown | dict.fromkeys(hidden, "(hidden value 1)")
    (finding,) = diagnosis.findings
    assert re.match(r"NCCL_VENDOR_THING differs: .*hidden value 1.*hidden value 2", finding.seen)


def test_a_secret_in_a_message_is_hidden():
    assert privacy.redact("tcp://me:pw@localhost:1/?token=abc failed") == (
        "tcp://(hidden)@localhost:1/?(hidden) failed"
    )


@pytest.mark.parametrize(
    ("names", "short"),
    [
        (["node01", "node02", "node04", "login"], "node[01-02,04],login"),
        (["n9.site", "n10.site", "n11.site"], "n9.site,n[10-11].site"),
        ([f"n{number:03}" for number in range(0, 200, 2)], "n[000,002,004,...,198]"),
    ],
)
def test_hosts_are_written_as_slurm_writes_them(names, short):
    assert wording.hosts(Record(0, 1, name) for name in names).replace(", ", ",") == short
