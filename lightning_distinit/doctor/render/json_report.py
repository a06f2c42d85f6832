"""The report as one JSON object, for scripts."""

import json

from lightning_distinit.doctor.diagnosis import Diagnosis

_VERSION = 1
_JOB_FIELDS = ("launcher", "world_size", "num_nodes", "backend", "address", "port")
_OMITTED = ("boot", "revision", "is_late", "has_answered", "machine", "world_size", "num_nodes", "launcher")


def render(diagnosis: Diagnosis) -> str:
    records = diagnosis.records
    machines: dict[str, list[str]] = {}
    for record in records:
        if record.machine:
            machines.setdefault(record.machine, []).append(record.host)
    return json.dumps(
        {
            "version": _VERSION,
            "ok": diagnosis.status == 0,
            **{name: getattr(records[0], name) for name in _JOB_FIELDS},
            "findings": [vars(finding) for finding in diagnosis.findings],
            "machines": [{"hosts": hosts, "machine": json.loads(text)} for text, hosts in machines.items()],
            "ranks": [
                {name: value for name, value in vars(record).items() if name not in _OMITTED}
                for record in records
            ],
        }
    )
