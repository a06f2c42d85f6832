"""Reads the doctor's JSON report from a job's output."""

import json


def the_report(output):
    """The only JSON report in all that the ranks printed."""
    reports = [json.loads(line) for line in output.splitlines() if line.startswith('{"version"')]
    assert len(reports) == 1, output
    return reports[0]


def findings(report):
    """All but a true ``partial-core``, which any test gets when the machine is busy."""
    found = [(finding["id"], finding["ranks"]) for finding in report["findings"]]
    slowed = {record["rank"] for record in report["ranks"] if _has_waited_for_its_core(record)}
    return [(name, ranks) for name, ranks in found if name != "partial-core" or not slowed.issuperset(ranks)]


def _has_waited_for_its_core(record):
    """Go by the work that the rank got done in all its ten rounds, which is not what the check reads."""
    rates, full_rate = sorted(record["gflops"]), record["cpu_time_gflops"]
    return len(rates) == 10 and rates[-2] < 0.6 * (full_rate or 0)
