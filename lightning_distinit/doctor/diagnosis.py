"""Runs every check on the ranks' records."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_distinit.doctor import privacy
from lightning_distinit.doctor.checks import agreement, connection, placement, preemption, speed
from lightning_distinit.doctor.records import Finding, Record


@dataclass(frozen=True)
class Diagnosis:
    """The records that were received, sorted by rank, and the findings, with errors first."""

    records: Sequence[Record]
    findings: Sequence[Finding]

    @property
    def status(self) -> int:
        return int(any(finding.severity == "error" for finding in self.findings))


def diagnose(records: Sequence[Record]) -> Diagnosis:
    records = privacy.without_digests(sorted(records, key=lambda record: record.rank))
    checks = (connection.check, agreement.check, placement.check, speed.check, preemption.check)
    findings = [finding for check in checks for finding in check(records)]
    return Diagnosis(records, sorted(findings, key=lambda finding: finding.severity))
