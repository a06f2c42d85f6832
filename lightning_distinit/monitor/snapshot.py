"""What a rank says about itself when the job may be stuck. These are the parts of a ``Snapshot`` message."""

from dataclasses import dataclass

# The states of a rank. Each completes "rank 1 is ...".
WAITING = "waiting"
BROKEN = "in a failed collective"
ABORTED = "aborted"
EXITING = "exiting"
EXITED = "exited"
RUNNING = "running"
LOADING = "in the data loader"
SAVING = "saving"
DEBUGGING = "in a debugger"
HOLDING_GIL = "holding the GIL"
STOPPED = "stopped"
SILENT = "not answering"

#: Those in which a rank is held by a collective.
BLOCKED = (WAITING, BROKEN, ABORTED)
#: Those in which it does nothing that could release another rank.
NOT_AT_WORK = (*BLOCKED, EXITED)


@dataclass(frozen=True)
class Site:
    """A stack, reduced to what its user will recognise."""

    line: str = ""
    """The user's innermost line, as in "train.py:88 in main: model.save()"."""
    call: str = ""
    """The call that hides a collective, if it is one that ``compat.library_frames`` knows."""
    via: str = ""
    """Otherwise, the library's function that the line has led to."""


@dataclass(frozen=True)
class Collective:
    """One that the rank has begun in the default group."""

    number: int
    operation: str
    backend: str = "gloo"
    size: int = 0
    """In bytes, or 0 if that is unknown."""
    is_awaited: bool = False
    """Whether it is unfinished, and the rank can't go on without it."""
    site: Site = Site()


@dataclass(frozen=True)
class BatchCount:
    """How many batches the rank has had in one pass over a loader."""

    name: str
    """As in "epoch 3". It is the same on all ranks."""
    batches: int
    is_final: bool = True


@dataclass(frozen=True)
class LoopState:
    """What only the front end knows."""

    batch_counts: tuple[BatchCount, ...] = ()
    should_stop: bool = False
    synced_metrics: tuple[str, ...] = ()
    """The names that have been logged with ``sync_dist=True``."""
