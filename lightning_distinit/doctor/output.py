"""Writes the report where the user asked for it."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_distinit.doctor.diagnosis import diagnose
from lightning_distinit.doctor.records import Record
from lightning_distinit.doctor.render import html_report, json_report, text_report


class Output:
    """Reserves stdout for the report, and redirects whatever libraries print there to stderr."""

    def __init__(self, as_json: bool, html: str | None) -> None:
        self._render, self._html = (json_report if as_json else text_report).render, html
        sys.stdout.flush()
        self._stream = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
        os.dup2(2, 1)

    def report(self, records: Sequence[Record]) -> int:
        """Write the report and return the exit status."""
        diagnosis = diagnose(records)
        with suppress(BrokenPipeError):
            print(self._render(diagnosis), file=self._stream, flush=True)
        if self._html is not None:
            try:
                Path(self._html).write_text(html_report.render(diagnosis), encoding="utf-8")
            except OSError as error:
                problem = f"--html is {self._html!r}, which can't be written ({error.strerror})"
                print(f"distinit: {problem}. Name a file in a folder of yours.", file=sys.stderr)
                return diagnosis.status or 2
        return diagnosis.status
