"""Takes a ``metrics.csv`` back to a checkpoint, so that a resumed job writes each row once."""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile

from fsspec.core import url_to_fs


def size_of(path: str) -> int:
    """The number of lines below the header. A new column rewrites the file, so an offset would not last."""
    filesystem, name = url_to_fs(path)
    return max(0, filesystem.cat_file(name).count(b"\n") - 1) if filesystem.isfile(name) else 0


class MetricsFile:
    """A file that had ``size`` rows when a checkpoint was saved, after the batch that is logged as ``step``.

    That batch's rows may follow the checkpoint, and they stay. Rows of later steps come from a job that was
    killed. The resumed job takes those steps again, so ``rewind`` moves their rows to another file.
    """

    def __init__(self, path: str, size: int, step: int) -> None:
        self._filesystem, self._name = url_to_fs(path)
        self._size, self._step = size, step
        self._may_recur: Counter[tuple[str, frozenset[str]]] = Counter()

    def rewind(self, set_aside: dict[int, dict[str, str]]) -> list[str]:
        """Returns the file's columns. ``set_aside`` gets the rows that are moved, by their positions.

        If fits share the file, the first one moves the rows of the next, which takes them back from there.
        """
        text = self._read(self._name)
        complete = text[: text.rfind("\n") + 1]  # A kill can cut the last line short.
        reader = csv.DictReader(io.StringIO(complete, newline=""))
        rows, columns = list(reader), list(reader.fieldnames or ())
        is_short = len(rows) < self._size
        while is_short and len(rows) in set_aside:
            rows.append(set_aside[len(rows)])
        late = list(takewhile(self._is_in_checkpoint, rows[self._size :]))
        kept = rows[: self._size] + late
        last = [row for row in rows[: self._size] if row.get("step") == str(self._step)] + late
        self._may_recur.update((row["step"], frozenset(filter(row.get, row))) for row in last)
        if len(kept) < len(rows):
            set_aside.update(enumerate(rows[len(kept) :], len(kept)))
            folder = self._name.rpartition("/")[0]
            other = f"{folder}/discarded_metrics.csv"
            earlier = csv.DictReader(io.StringIO(self._read(other), newline=""))
            discarded = [*earlier, *rows[len(kept) :]]
            self._write(other, sorted({*columns, *(earlier.fieldnames or ())}), discarded)
        if columns and (len(kept) < len(rows) or is_short or complete != text):
            self._write(self._name, columns, kept)
        elif not columns and self._filesystem.isfile(self._name):  # The writer adds no header to a file.
            self._filesystem.rm_file(self._name)
        return columns

    def is_there(self, metrics: Iterable[str], step: int | None) -> bool:
        """Whether the file has this row already, as when the resumed job repeats a validation."""
        row = (str(step), frozenset({*metrics, "step"}))
        if not self._may_recur[row]:
            return False
        self._may_recur[row] -= 1
        return True

    def _is_in_checkpoint(self, row: dict[str, str]) -> bool:
        step = row.get("step") or ""
        return step.isdecimal() and int(step) <= self._step

    def _read(self, name: str) -> str:
        return str(self._filesystem.read_text(name, newline="")) if self._filesystem.isfile(name) else ""

    def _write(self, name: str, columns: list[str], rows: list[dict[str, str]]) -> None:
        with self._filesystem.open(f"{name}.partial", "w", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        self._filesystem.mv(f"{name}.partial", name)
