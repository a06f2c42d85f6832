"""The messages between a rank, its monitor and the coordinator. ``wire.py`` turns them into bytes."""

from dataclasses import dataclass, field

from lightning_distinit.monitor.snapshot import Collective, LoopState, Site

STOPPED_STATUS = 143


@dataclass(frozen=True)
class Message:
    """The base of all messages. A field may be a number, a boolean, a string, a dataclass or a tuple."""


# From a rank to the coordinator. The rank's monitor forwards them, and sends some in the rank's name.


@dataclass(frozen=True)
class Hello(Message):
    """The first message on a connection."""

    rank: int
    host: str
    secret: str


@dataclass(frozen=True)
class RunStarted(Message):
    """The rank has begun a fit, test or the like. All ranks number their runs alike."""

    run: int
    stall_timeout: float = 0.0
    has_steps: bool = True
    """Without steps, only a rank that keeps another waiting in a collective has stalled."""
    watches_ctrl_c: bool = False


@dataclass(frozen=True)
class RunEnded(Message):
    """The run is over, and so is the framework's handling of any exception."""


@dataclass(frozen=True)
class Heartbeat(Message):
    """How far the rank has come. It is sent only while some policy needs it."""

    collectives: int = 0
    progress: int = 0
    """Rises whenever the run passes one of our hooks."""
    waited: float = 0.0
    """Seconds in the present collective or backward pass."""
    call: str = ""
    """The name of that function."""
    idle: float = 0.0
    """The last so many of those seconds in which the process has used next to no CPU time."""
    is_asynchronous: bool = False
    is_debugging: bool = False


@dataclass(frozen=True)
class AtStep(Message):
    """The rank's monitor says this ahead of any message that may be reported with a step."""

    step: int


@dataclass(frozen=True)
class Waiting(Message):
    """The rank has been held by a collective for a while, or goes on again."""

    is_waiting: bool
    collectives: int = 0


@dataclass(frozen=True)
class Idle(Message):
    """The rank has made no progress in its run for a while, for whatever reason, or does so again."""

    is_idle: bool


@dataclass(frozen=True)
class Snapshot(Message):
    """The answer to ``Inspect``, or with the number 0, the last word of a rank that exits or is aborted."""

    inspection: int
    state: str
    operation: str = ""
    """The collective that holds the rank, in any group."""
    site: Site = field(default_factory=Site)
    stack: str = ""
    """The main thread's."""
    metric: str = ""
    collectives: tuple[Collective, ...] = ()
    loop: LoopState = field(default_factory=LoopState)
    is_in_debugger: bool = False


@dataclass(frozen=True)
class Interrupted(Message):
    """Ctrl-C or a fatal signal has reached the rank, so it may not answer any more."""


@dataclass(frozen=True)
class StepTimes(Message):
    """One round of timed steps. Each tuple has a window's mean, in microseconds a step."""

    run: int
    round: int
    seconds: float
    """The length of the whole round."""
    data: tuple[int, ...]
    computing: tuple[int, ...]
    waiting: tuple[int, ...]
    is_last: bool = False


@dataclass(frozen=True)
class ReportTo(Message):
    """From rank 0: the ``report_file``, and the launch and placement as JSON."""

    path: str
    start: str


@dataclass(frozen=True)
class Saving(Message):
    """The rank begins or ends the writing of a checkpoint."""

    is_saving: bool


@dataclass(frozen=True)
class Raised(Message):
    """An exception is leaving the run. This is no failure yet, as the user may catch it."""

    text: str
    traceback: str = ""
    collectives: int = 0


@dataclass(frozen=True)
class Failed(Message):
    """The rank can't go on. ``cause`` completes the sentence "rank 1 on node01 ..."."""

    cause: str
    status: int = 1
    stack: str = ""
    kind: str = "killed"


@dataclass(frozen=True)
class Exiting(Message):
    """The rank has begun its exit, and its status is not known yet. The coordinator tells all ranks."""


@dataclass(frozen=True)
class Exited(Message):
    """The rank's status. Its process waits for ``ExitAllowed``."""

    status: int


@dataclass(frozen=True)
class StopRequested(Message):
    """The rank asks all ranks to stop at one step. ``reason`` completes "rank 1 on node01 ..."."""

    reason: str


@dataclass(frozen=True)
class Position(Message):
    """The answer to ``ReportPosition``. The rank waits at its next stopping point until ``StopAt`` comes."""

    point: tuple[int, ...]
    """The run, the step boundary in it, and the evaluation batch after that boundary."""
    batches: int = 0
    """The evaluation batches that this rank has between this boundary and the next."""


@dataclass(frozen=True)
class StopReached(Message):
    """The rank has come to the agreed point."""


@dataclass(frozen=True)
class Suspended(Message):
    """The rank's process has been stopped by a signal, or goes on again."""

    is_suspended: bool


@dataclass(frozen=True)
class Silent(Message):
    """The rank's host has stopped answering, or answers again. The receiver says this in the rank's name."""

    is_silent: bool


# From the coordinator to the ranks.


@dataclass(frozen=True)
class Ready(Message):
    """The coordinator has accepted a connection, or a monitor has started."""


@dataclass(frozen=True)
class EndJob(Message):
    """The job has failed because of ``rank``, or with -1, of no single rank. Every process ends."""

    rank: int
    host: str
    cause: str
    status: int = 1
    traceback: str = ""
    step: int = -1
    kind: str = "killed"
    """For the ``report_file``, whose manual lists the kinds."""
    told_by: int = -1
    """The rank whose monitor has already printed this, with a report."""

    @property
    def summary(self) -> str:
        text = f"rank {self.rank} on {self.host} {self.cause}" if self.rank >= 0 else self.cause
        return f"{text} (step {self.step})" if self.step >= 0 else text


@dataclass(frozen=True)
class Notice(Message):
    """A text for the monitor of ``rank`` to print. Each ``topic`` is said once."""

    rank: int
    text: str
    topic: str
    details: str = ""
    """For the ``report_file``, as JSON."""


@dataclass(frozen=True)
class Inspect(Message):
    """Asks every rank for a ``Snapshot``. A rank's monitor answers if the rank can't."""

    number: int
    is_thorough: bool = False
    """Whether the monitor should then get the stack from faulthandler."""
    is_final: bool = False
    """Whether the job is about to end, so that a rank which is stopped may be woken for that."""


@dataclass(frozen=True)
class Awaited(Message):
    """For rank 0: every other rank has exited, or waits and has begun at least this many collectives."""

    collectives: int


@dataclass(frozen=True)
class SendHeartbeats(Message):
    """Some policy needs to know how far the ranks have come, until their next run begins."""


@dataclass(frozen=True)
class RaiseVerdict(Message):
    """Whether all ranks have raised at the same place in this run, and so can still use collectives."""

    run: int
    together: bool


@dataclass(frozen=True)
class ReportPosition(Message):
    """Some rank has asked for a stop."""


@dataclass(frozen=True)
class StopAt(Message):
    """The agreed point, and who has asked for the stop."""

    point: tuple[int, ...]
    rank: int
    host: str
    reason: str


@dataclass(frozen=True)
class ExitAllowed(Message):
    """This rank has exited in order. If it is rank 0, a scheduler may now end the coordinator."""

    rank: int


@dataclass(frozen=True)
class JobFinished(Message):
    """All ranks have exited in order, except any that can't be reached."""


# From a policy to the job's state alone.


@dataclass(frozen=True)
class Noted(Message):
    """The ``topic`` has been dealt with, and there is nothing to say."""

    topic: str


@dataclass(frozen=True)
class Verdict(Message):
    """The job will end, once the ranks have said where they are."""

    end: EndJob
    is_inspected: bool = False
    """Whether they have just done so."""
    blames_odd_rank: bool = False
    """Whether their answers may show that another rank is the cause."""


# Between a rank and its own monitor.


@dataclass(frozen=True)
class Listening(Message):
    """The kernel's id of the thread that reads the monitor's messages."""

    thread: int


@dataclass(frozen=True)
class SyncedMetrics(Message):
    """The names that the rank is about to sync, in case the backend aborts it for them."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class ScanChildren(Message):
    """The rank may have started processes."""


@dataclass(frozen=True)
class SignalReceived(Message):
    """The monitor has seen a signal arrive at the rank, whose main thread may be too busy to handle it."""

    number: int


@dataclass(frozen=True)
class CtrlCHandled(Message):
    """The rank is not stuck, or Ctrl-C is not ours to judge."""


@dataclass(frozen=True)
class EndingItself(Message):
    """The rank has heard ``EndJob``, and will have ended within ``seconds``."""

    seconds: float


@dataclass(frozen=True)
class Leaving(Message):
    """The rank leaves the job in health, and doesn't wait for the ranks that it has started."""


@dataclass(frozen=True)
class Detach(Message):
    """The sender has no more use for the other. A monitor that gets this exits, and leaves its rank alone."""


@dataclass(frozen=True)
class CoordinatorLost(Message):
    """The job goes on without a coordinator."""

    warning: str = ""
