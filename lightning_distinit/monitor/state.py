"""What every rank has last reported, and what has been decided. It has no clock and no sockets."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from lightning_distinit import deadlines
from lightning_distinit.monitor.messages import (
    AtStep,
    EndJob,
    ExitAllowed,
    Exited,
    Exiting,
    Failed,
    Heartbeat,
    Idle,
    Inspect,
    Interrupted,
    JobFinished,
    Message,
    Noted,
    Notice,
    Position,
    Raised,
    RaiseVerdict,
    ReportPosition,
    ReportTo,
    RunEnded,
    RunStarted,
    Saving,
    SendHeartbeats,
    Silent,
    Snapshot,
    StepTimes,
    StopAt,
    StopReached,
    StopRequested,
    Suspended,
    Verdict,
    Waiting,
)
from lightning_distinit.monitor.snapshot import ABORTED
from lightning_distinit.monitor.stragglers import StepStatistics

_HEARTBEATS_A_SECOND = 1000
_MOST_REPORTS = 16


def heartbeat_lag(world_size: int) -> float:
    """How long a monitor holds back heartbeats, so that a large job can't flood the coordinator."""
    return world_size / _HEARTBEATS_A_SECOND if 4 * world_size > _HEARTBEATS_A_SECOND else 0.0


@dataclass
class RankState:
    """One rank that has joined. Times are those of ``JobState.now``."""

    number: int
    host: str
    run: RunStarted = field(default_factory=lambda: RunStarted(0))
    is_in_run: bool = False
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    heard_at: float = 0.0
    moved_at: float = 0.0
    is_saving: bool = False
    is_suspended: bool = False
    silent_since: float | None = None
    exception: Raised | None = None
    handling_since: float = 0.0
    """When it raised, or was last seen saving or in a debugger since."""
    position: Position | None = None
    stopped_in: int | None = None
    """The run in which it reached the agreed stop."""
    step: int = -1
    snapshot: Snapshot | None = None
    last_snapshot: Snapshot | None = None
    """From its exit or its crash."""

    @property
    def is_aborted(self) -> bool:
        """Whether the backend has aborted it in a collective."""
        return self.last_snapshot is not None and self.last_snapshot.state == ABORTED

    @property
    def is_excused(self) -> bool:
        """Whether it may keep the others waiting for any length of time."""
        return self.is_saving or self.heartbeat.is_debugging


@dataclass
class Stop:
    """A stop that some rank has asked for."""

    asker: RankState
    reason: str
    requested_at: float
    is_announced: bool = False
    point: tuple[int, ...] | None = None
    reached_by: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Stall:
    """The wait of the rank that has waited longest. It ends when that rank goes on."""

    rank: int
    since: float


@dataclass
class Inspection:
    """The coordinator has asked the ranks where they are."""

    number: int
    began_at: float
    is_thorough: bool
    wait_changes: int
    """The job's count of them at that time."""
    unanswered: set[int]


@dataclass
class JobState:
    """``receive`` and ``advance`` bring the news, policies read it, and ``record`` notes their commands."""

    world_size: int
    now: float = 0.0
    ranks: dict[int, RankState] = field(default_factory=dict)
    """Those that have joined, and have not been allowed to exit."""
    exited: dict[int, RankState] = field(default_factory=dict)
    moved_at: float = 0.0
    """When any rank last made progress, or had a reason to make none."""
    endings: dict[int, Exited | Failed] = field(default_factory=dict)
    """By rank, in the order in which they came."""
    is_any_exiting: bool = False
    first_raised_at: dict[int, float] = field(default_factory=dict)
    """By run."""
    stop: Stop | None = None
    next_stop: Stop | None = None
    """From a rank that has caught the present stop, while another has yet to reach it."""

    waiting: dict[int, int] = field(default_factory=dict)
    """The ranks that a collective holds, the earliest first, with how many collectives each has begun."""
    wait_changes: int = 0
    """How often a rank has begun or ended a wait, or exited."""
    stall: Stall | None = None
    ended_stall: Stall | None = None
    """The latest that lasted long enough to be reported."""
    idle: dict[int, float] = field(default_factory=dict)
    """The ranks that have long made no progress, the earliest first, with the time at which each said so."""
    is_interrupted: bool = False
    report_to: ReportTo | None = None
    step_times: StepStatistics = field(init=False)

    inspection: Inspection | None = None
    reports: list[Notice] = field(default_factory=list)
    """The latest of those that have shown where the ranks are."""
    verdict: Verdict | None = None
    verdict_at: float = 0.0
    raised_together: dict[int, bool] = field(default_factory=dict)
    """The verdicts, by run."""
    said: set[str] = field(default_factory=set)
    """The topics of the notices so far."""
    has_asked_for_heartbeats: bool = False
    has_announced_exit: bool = False
    is_finished: bool = False
    failure: EndJob | None = None

    def __post_init__(self) -> None:
        self.step_times = StepStatistics(self.world_size)

    @property
    def lag(self) -> float:
        """How old a heartbeat may be."""
        return heartbeat_lag(self.world_size)

    @property
    def speaker(self) -> int:
        """The rank whose monitor prints for the whole job."""
        return min((rank.number for rank in self.ranks.values() if rank.silent_since is None), default=0)

    def all_ranks(self) -> Iterable[RankState]:
        return chain(self.ranks.values(), self.exited.values())

    def end(self, number: int, kind: str, cause: str, status: int = 1, traceback: str = "") -> EndJob:
        """The command that ends the job because of this rank."""
        rank = self.ranks.get(number) or self.exited[number]
        return EndJob(number, rank.host, cause, status, traceback, rank.step, kind)

    def join(self, number: int, host: str) -> None:
        self.ranks[number] = RankState(number, host)

    def receive(self, number: int, message: Message) -> None:
        if (rank := self.ranks.get(number)) is None:
            return
        if not isinstance(message, Silent | Suspended | Snapshot | AtStep):
            rank.heard_at = self.now
        match message:
            case Silent(is_silent) if is_silent != (rank.silent_since is not None):
                rank.silent_since = self.now if is_silent else None
                # An outage began earlier, but without a stall_timeout nobody has reported progress since.
                # When it ends, the time starts anew: TCP may take as long again to deliver what is queued.
                earlier = deadlines.SILENCE if is_silent and rank.run.stall_timeout else 0.0
                self.moved_at = max(self.moved_at, self.now - earlier)
            case Suspended(is_suspended):
                rank.is_suspended = is_suspended
            case RunStarted():
                rank.run, rank.is_in_run, rank.exception, self.moved_at = message, True, None, self.now
                self.has_asked_for_heartbeats = self.is_interrupted = False
                self._forget_caught_stop()
            case RunEnded():
                rank.is_in_run, self.moved_at = False, self.now
            case Heartbeat(collectives, progress):
                if (collectives, progress) != (rank.heartbeat.collectives, rank.heartbeat.progress):
                    rank.moved_at = self.moved_at = self.now
                rank.heartbeat = message
            case AtStep(step):
                rank.step = step
            case Waiting(is_waiting, collectives):
                self._set_waiting(number, collectives if is_waiting else None)
            case Idle(True):
                self.idle[number] = self.now
            case Idle(False):
                self.idle.pop(number, None)
            case Snapshot(0):
                rank.last_snapshot = message
            case Snapshot(inspection) if self.inspection and inspection == self.inspection.number:
                rank.snapshot = message
                self._note_answer(number)
            case Interrupted():
                self.is_interrupted = True
            case StepTimes():
                self.step_times.add(number, message)
            case ReportTo():
                self.report_to = message
            case Saving(is_saving):
                rank.is_saving = is_saving
            case Raised():
                rank.exception, rank.handling_since, self.moved_at = message, self.now, self.now
                self.first_raised_at.setdefault(rank.run.run, self.now)
            case Exiting():
                self.is_any_exiting = True
            case Exited() | Failed():
                self.endings.setdefault(number, message)
            case StopRequested() if self.stop is None:
                self.stop = Stop(rank, message.reason, self.now)
            case StopRequested() if rank.stopped_in not in (None, rank.run.run):
                self.next_stop = self.next_stop or Stop(rank, message.reason, self.now)
            case Position() if self.stop and self.stop.point is None:
                rank.position = message
            case StopReached() if self.stop:
                rank.stopped_in = rank.run.run
                self.stop.reached_by.add(number)
                self._forget_caught_stop()

    def advance(self, seconds: float) -> None:
        """Let time pass, unless the whole job is suspended."""
        ranks = [rank for rank in self.ranks.values() if rank.silent_since is None]
        if ranks and all(rank.is_suspended for rank in ranks):
            return
        self.now += seconds
        latest = max((rank.run.run for rank in ranks if rank.is_in_run), default=0)
        for rank in ranks:
            if rank.is_excused:
                rank.handling_since = self.now
            # The others may be waiting for a rank that has yet to join their run.
            if rank.is_excused or (rank.run.run < latest and not rank.is_in_run):
                self.moved_at = self.now

    def record(self, command: Message) -> None:
        match command:
            case EndJob():
                self.failure = command
            case RaiseVerdict(run, together):
                self.raised_together[run] = together
            case Notice(topic=topic) | Noted(topic=topic):
                self.said.add(topic)
                if isinstance(command, Notice) and command.details:
                    self.reports = [*self.reports[1 - _MOST_REPORTS :], command]
            case Inspect(number, is_thorough):
                asked = {rank.number for rank in self.ranks.values() if not rank.is_aborted}
                self.inspection = Inspection(number, self.now, is_thorough, self.wait_changes, asked)
            case Verdict():
                self.verdict, self.verdict_at = command, self.now
            case SendHeartbeats():
                self.has_asked_for_heartbeats = True
            case Exiting():
                self.has_announced_exit = True
            case ExitAllowed(number):
                self.exited[number] = self.ranks.pop(number)
                del self.endings[number]
                self.idle.pop(number, None)
                self._set_waiting(number, None)
                self._note_answer(number)
            case JobFinished():
                self.is_finished = True
            case ReportPosition() if self.stop:
                self.stop.is_announced = True
            case StopAt(point) if self.stop:
                self.stop.point = point

    def _set_waiting(self, number: int, collectives: int | None) -> None:
        self.wait_changes += 1
        if collectives is not None:
            self.waiting[number] = collectives
            self.stall = self.stall or Stall(number, self.now - deadlines.COLLECTIVE)
        elif self.waiting.pop(number, None) is not None and self.stall and self.stall.rank == number:
            if self.now - self.stall.since > deadlines.STALL_REPORT / 2:
                self.ended_stall = self.stall
            self.stall = Stall(next(reversed(self.waiting)), self.now) if self.waiting else None

    def _note_answer(self, number: int) -> None:
        if self.inspection:
            self.inspection.unanswered.discard(number)

    def _forget_caught_stop(self) -> None:
        """If all ranks have stopped and one begins another run, the user has caught the stop."""
        ranks = self.ranks.values()
        if self.stop is None or len(self.stop.reached_by) < len(ranks):
            return
        if (
            any(rank.run.run != rank.stopped_in for rank in ranks)
            and self.stop.reached_by >= self.ranks.keys()
        ):
            self.stop, self.next_stop = self.next_stop, None
            for rank in ranks:
                rank.position = rank.stopped_in = None
