"""Chooses the variables that a report may show, and hides anything that may be a secret."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lightning_distinit.doctor.records import Record
from lightning_distinit.errors import shorten

_COLLECTIVE_VARIABLE = re.compile(r"(?:TORCH_NCCL|NCCL|GLOO)_(\w{1,80})", re.ASCII)
#: Settings whose values are words or paths. Any other value is shown only if it is a short number.
_TEXT_SETTINGS = re.compile(
    "ALGO|PROTO|DEBUG|DEBUG_SUBSYS|NET|(NET|TUNER|PROFILER)_PLUGIN|(SOCKET|OOB_NET)_IFNAME|SOCKET_FAMILY"
    "|IB_HCA|IB_PKEY|IB_ADDR_(FAMILY|RANGE)|(P2P|NET_GDR)_LEVEL|LAUNCH_MODE|(TOPO|GRAPH|CONF)_FILE"
    "|DEVICE_TRANSPORT"
)
#: These settings are expected to differ between ranks, so the report leaves them out.
_PER_RANK_SETTINGS = re.compile("HOSTID|COMM_ID|DEBUG_FILE|.*(DUMP|TEMP|PIPE)_FILE")
_SECRET_NAME = re.compile("TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|(?<!IB_P)KEY", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # A URL's user and password.
    r"|\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA|eyJ)[\w.-]{12,}"
    r"|\b(?=[A-Za-z+]*[0-9])[A-Za-z0-9+]{32,}"
    r"|(?i:token|secret|password|key)=[^\s&]+"
)
_DIGEST_PREFIX = "\0"


def redact(text: str, limit: int = 200) -> str:
    return shorten(_SECRET_TEXT.sub("(hidden)", text[: 4 * limit]), limit)


def launch_variables(variables: Sequence[tuple[str, str]]) -> dict[str, str]:
    return {name: "(hidden)" if _SECRET_NAME.search(name) else redact(value) for name, value in variables}


def collective_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """NCCL's and gloo's variables. A value that is unsafe to show is sent as a digest, for comparison."""
    found = {}
    for name, value in sorted(environ.items()):
        match = _COLLECTIVE_VARIABLE.fullmatch(name)
        if not match or _PER_RANK_SETTINGS.fullmatch(match[1]) or _SECRET_NAME.search(name):
            continue
        is_safe_text = _TEXT_SETTINGS.fullmatch(match[1]) and redact(value, 400) == value
        if is_safe_text or re.fullmatch(r"-?[0-9]{0,10}", value):
            found[name] = value
        else:
            found[name] = _DIGEST_PREFIX + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:6]
    return found


def without_digests(records: Sequence[Record]) -> list[Record]:
    """Number the hidden values, because a digest would let a reader test guesses at a secret."""
    numbers: dict[str, dict[str, int]] = {}

    def shown(name: str, value: str) -> str:
        if not value.startswith(_DIGEST_PREFIX):
            return value
        seen = numbers.setdefault(name, {})
        return f"(hidden value {seen.setdefault(value, len(seen) + 1)})"

    return [
        replace(record, variables={name: shown(name, value) for name, value in record.variables.items()})
        for record in records
    ]
