"""Finds and parses sbatch's ``--signal`` option."""

import re
import shlex
import signal
from contextlib import suppress
from dataclasses import dataclass

_VALUE = re.compile(r"(?:([BR]{1,2}):)?(?:SIG)?([A-Z0-9]{1,8})(?:@([0-9]{1,5}))?")
_DEFAULT_SECONDS = 60


@dataclass(frozen=True)
class SignalOption:
    """Which signal Slurm sends ahead of the time limit, how long before, and to whom."""

    signal: signal.Signals
    seconds: int
    is_for_batch_shell: bool

    @classmethod
    def parse(cls, text: str) -> "SignalOption | None":
        if match := _VALUE.fullmatch(text.upper()):
            flags, name, seconds = match.groups("")
            with suppress(KeyError, ValueError):
                number = signal.Signals(int(name)) if name.isdecimal() else signal.Signals[f"SIG{name}"]
                return cls(number, int(seconds or _DEFAULT_SECONDS), "B" in flags)
        return None


def find_in_script(script: str) -> str:
    """The value that sbatch takes: the last one before the script's first command."""
    words = []
    for line in script.splitlines():
        if line.startswith("#SBATCH"):
            with suppress(ValueError):
                words += shlex.split(line.removeprefix("#SBATCH"), comments=True)
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    value = ""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word in ("hetjob", "packjob"):  # The options of the next component follow.
            break
        if match := re.fullmatch(r"--sig(?:n|na|nal)?(?:=(.*))?", word):
            value = following if match[1] is None else match[1]
    return value
