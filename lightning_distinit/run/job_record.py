"""The list of a Slurm job's fits and their checkpoints, from which the restarted job finds them again.

It lies in the folder from which the job was submitted, which is the same in every attempt. Each fit has a
file of its own, so that steps which run at the same time need no lock.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

_VERSION = 1
_MOST_CHECKPOINTS = 8


@dataclass
class FitRecord:
    """What one fit has saved, over all attempts of its job."""

    name: str
    """It begins with the key of its identity, and sorts by the order of the job's fits with that key."""
    model: str
    path: str
    """Where it saves when it is requeued."""
    attempt: int
    """The restart count under which it last ran."""
    details: list[str] = field(default_factory=list)
    """Those of its identity."""
    process: str = ""
    """Rank 0's host and process id when it last ran."""
    is_finished: bool = False
    is_requeued: bool = False
    """Whether it has asked for a requeue, or has resumed after one."""
    checkpoints: dict[str, int] = field(default_factory=dict)
    """The step of each of its latest checkpoints, the newest last."""

    def add_checkpoint(self, path: str, step: int) -> None:
        others = [item for item in self.checkpoints.items() if item[0] != path]
        self.checkpoints = dict([*others, (path, step)][-_MOST_CHECKPOINTS:])


class JobRecord:
    """Reads and writes the records of one job's fits. Without ``SLURM_SUBMIT_DIR`` it keeps none."""

    def __init__(self, job: str) -> None:
        parent = os.environ.get("SLURM_SUBMIT_DIR")
        cluster = "".join(filter(str.isalnum, os.environ.get("SLURM_CLUSTER_NAME", "slurm")))
        self.folder = Path(parent, ".distinit", f"{cluster}-{job}") if parent else None

    def read(self) -> dict[str, FitRecord]:
        """A file that can't be read counts as missing."""
        fits = {}
        with suppress(OSError):
            for path in sorted(self.folder.glob("*.json")) if self.folder else ():
                with suppress(OSError, ValueError, TypeError, KeyError):
                    fits[path.stem] = FitRecord(**json.loads(path.read_text())["fit"])
        return fits

    def write(self, fit: FitRecord) -> None:
        """Raises ``OSError``."""
        if self.folder is None:
            return
        if not self.folder.exists():
            self.folder.parent.mkdir(exist_ok=True)
            self.folder.with_name(".gitignore").write_text("*\n")
            self.folder.mkdir(exist_ok=True)
        partial = self.folder / f"{fit.name}.{os.urandom(4).hex()}.partial"
        with partial.open("x") as file:
            json.dump({"version": _VERSION, "fit": asdict(fit)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.folder / f"{fit.name}.json")
