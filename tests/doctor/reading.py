"""Reads the doctor's JSON report from a job's output."""

import json


def the_report(output):
    """The only JSON report in all that the ranks printed."""
    reports = [json.loads(line) for line in output.splitlines() if line.startswith('{"version"')]
    assert len(reports) == 1, output
    return reports[0]


def findings(report):
    return [(finding["id"], finding["ranks"]) for finding in report["findings"]]
