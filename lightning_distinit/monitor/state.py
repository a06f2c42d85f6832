"""What every rank has last reported, and what has been decided. It has no clock and no sockets."""

from dataclasses import dataclass, field

from lightning_distinit import deadlines
from lightning_distinit.monitor.messages import (
    EndJob,
    ExitAllowed,
    Exited,
    Exiting,
    Failed,
    Heartbeat,
    JobFinished,
    Message,
    Notice,
    Position,
    Raised,
    RaiseVerdict,
    ReportPosition,
    RunEnded,
    RunStarted,
    Saving,
    SendHeartbeats,
    Silent,
    StopAt,
    StopReached,
    StopRequested,
    Suspended,
)


@dataclass
class RankState:
    """One rank that has joined, and has not been allowed to exit. Times are those of ``JobState.now``."""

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


@dataclass
class JobState:
    """``receive`` and ``advance`` bring the news, policies read it, and ``record`` notes their commands."""

    world_size: int
    now: float = 0.0
    ranks: dict[int, RankState] = field(default_factory=dict)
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

    raised_together: dict[int, bool] = field(default_factory=dict)
    """The verdicts, by run."""
    said: set[str] = field(default_factory=set)
    """The topics of the notices so far."""
    has_asked_for_heartbeats: bool = False
    has_announced_exit: bool = False
    is_finished: bool = False
    failure: EndJob | None = None

    def join(self, number: int, host: str) -> None:
        self.ranks[number] = RankState(number, host)

    def receive(self, number: int, message: Message) -> None:
        if (rank := self.ranks.get(number)) is None:
            return
        if not isinstance(message, Silent | Suspended):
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
                self.has_asked_for_heartbeats = False
                self._forget_caught_stop()
            case RunEnded():
                rank.is_in_run, self.moved_at = False, self.now
            case Heartbeat(collectives, progress):
                if (collectives, progress) != (rank.heartbeat.collectives, rank.heartbeat.progress):
                    rank.moved_at = self.moved_at = self.now
                rank.heartbeat = message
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
            case Notice(topic=topic):
                self.said.add(topic)
            case SendHeartbeats():
                self.has_asked_for_heartbeats = True
            case Exiting():
                self.has_announced_exit = True
            case ExitAllowed(number):
                del self.ranks[number], self.endings[number]
            case JobFinished():
                self.is_finished = True
            case ReportPosition() if self.stop:
                self.stop.is_announced = True
            case StopAt(point) if self.stop:
                self.stop.point = point

    def _forget_caught_stop(self) -> None:
        """If all ranks have stopped and one begins another run, the user has caught the stop."""
        ranks = self.ranks.values()
        if self.stop is None or any(rank.stopped_in is None for rank in reversed(ranks)):
            return
        if any(rank.run.run != rank.stopped_in for rank in ranks):
            self.stop, self.next_stop = self.next_stop, None
            for rank in ranks:
                rank.position = rank.stopped_in = None
