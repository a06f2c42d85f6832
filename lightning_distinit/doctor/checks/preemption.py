"""Checks that the job could stop at an agreed step, save and requeue itself when its time is up.

Not every job wants that. So a setting that only leaves it out is no finding, but one that defeats it is.
"""

import signal
from collections.abc import Iterator, Sequence

from lightning_distinit.doctor.records import Finding, Record
from lightning_distinit.doctor.signal_option import SignalOption
from lightning_distinit.doctor.wording import numbers, sentence, who
from lightning_distinit.errors import few
from lightning_distinit.run.slurm import SECONDS_AHEAD

#: Slurm may send the signal this much sooner than it was asked to.
_SECONDS_EARLY = 60
_NO_GUARD = (
    "A job would run without its failure guard: it would not stop at an agreed step, save a"
    " preemption_checkpoint or explain a failure."
)
_NO_CHECKPOINT = "The job would end without a checkpoint, and would not requeue itself."
_NO_REQUEUE = "On its requeue signal, the job would save a checkpoint and end, but not start again."


def check(records: Sequence[Record]) -> Iterator[Finding]:
    yield from _guard(records)
    main = records[0]
    option = SignalOption.parse(main.signal_option)
    yield from _commands(main, option)
    if option:
        yield from _delivery(records, option)
        yield from _timing(main, option)


def _guard(records: Sequence[Record]) -> Iterator[Finding]:
    if cut_off := [record for record in records if record.monitor_port_error]:
        yield Finding(
            "monitor-port",
            "warning",
            numbers(cut_off),
            f"{sentence(who(cut_off))} reached the rendezvous, but not a second port of rank 0:"
            f" {cut_off[0].monitor_port_error}.",
            _NO_GUARD,
            "The coordinator listens on a port that the kernel chooses. Have the firewall allow the range in"
            " net.ipv4.ip_local_port_range between the nodes, or set MASTER_ADDR to rank 0's address on a"
            " network that has no firewall.",
        )
    if failed := [record for record in records if record.monitor_error]:
        yield Finding(
            "no-monitor",
            "warning",
            numbers(failed),
            failed[0].monitor_error.partition(". ")[0] + ".",
            _NO_GUARD,
            "The guard needs Linux with glibc, and a process and a few open files for each rank: check"
            " ulimit -u and ulimit -n. To do without it, pass failure_guard=False.",
        )


def _commands(main: Record, option: SignalOption | None) -> Iterator[Finding]:
    if main.scontrol_error:
        yield Finding(
            "no-scontrol",
            "warning",
            [main.rank],
            f"Rank 0 on {main.host} can't ask about job {main.slurm_job}: {main.scontrol_error}.",
            _NO_REQUEUE,
            "Put a working scontrol on the PATH. In a container, mount it with its libraries, slurm.conf and"
            " munge's socket.",
        )
    if main.may_requeue is False and option and option.signal != signal.SIGTERM:
        yield Finding(
            "no-requeue",
            "warning",
            [main.rank],
            f"Job {main.slurm_job} has --signal={main.signal_option}, but Slurm would refuse to requeue it"
            " (Requeue=0).",
            _NO_REQUEUE,
            "Add #SBATCH --requeue, and leave out any --no-requeue.",
        )
    if main.time_limit_error:
        yield Finding(
            "unknown-time-limit",
            "warning",
            [main.rank],
            f"Rank 0 on {main.host} can't tell when job {main.slurm_job} ends: {main.time_limit_error}.",
            "The job would not stop ahead of its time limit to save a preemption_checkpoint.",
            "Put a working squeue on the PATH, and check the node's clock and any SLURM_JOB_END_TIME. Or add"
            " #SBATCH --signal=TERM@120 to have Slurm stop the job.",
        )


def _delivery(records: Sequence[Record], option: SignalOption) -> Iterator[Finding]:
    main, name = records[0], option.signal.name

    def lost(group: Sequence[Record], cause: str, fix: str) -> Finding:
        seen = f"With --signal={main.signal_option}, {name} would not reach {who(group)}: {cause}."
        return Finding("signal-lost", "warning", numbers(group), seen, _NO_CHECKPOINT, fix)

    outside = [record for record in records if record.is_in_step is False]
    if option.is_for_batch_shell:  # What the script's trap does with the signal is up to it.
        is_rank = outside and not main.wrappers  # The script has ended with exec.
        survived = None if is_rank else main.batch_shell_signals
        if survived is not None and option.signal not in survived:
            fix = "Leave out B: and start the ranks with srun, or trap the signal and pass it on."
            yield lost(records, "B: sends it only to the batch script, which would die of it", fix)
    elif outside:
        yield lost(outside, "Slurm sends it only to what srun has started", "Start the ranks with srun.")
    elif wrapped := [record for record in records if fatal_wrappers(record, option.signal)]:
        names = few(fatal_wrappers(wrapped[0], option.signal))
        fix = (
            "End a wrapper script with exec, or trap the signal there and pass it on. Give torchrun"
            f" --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,{name}."
        )
        yield lost(wrapped, f"it would kill {names}, which runs between Slurm and the rank", fix)


def _timing(main: Record, option: SignalOption) -> Iterator[Finding]:
    if main.time_limit_s is None:
        return
    if option.seconds + _SECONDS_EARLY >= main.time_limit_s:
        yield Finding(
            "signal-early",
            "warning",
            [main.rank],
            f"With --signal={main.signal_option} and a time limit of {main.time_limit_s:,} s, the signal may"
            " come as soon as the job starts.",
            "A script that is still starting dies of it.",
            f"Raise --time. Slurm may send the signal up to {_SECONDS_EARLY} s sooner than you ask.",
        )
    elif option.seconds < SECONDS_AHEAD and option.signal != signal.SIGTERM:
        yield Finding(
            "signal-late",
            "warning",
            [main.rank],
            f"With --signal={main.signal_option}, the signal may come only {option.seconds} s before the time"
            " limit.",
            "That leaves little time for a step and a checkpoint. A job with a preemption_checkpoint stops"
            f" by itself {SECONDS_AHEAD:.0f} s before the limit, and then doesn't requeue.",
            f"Ask for it sooner, with --signal={main.signal_option.partition('@')[0]}@120.",
        )


def fatal_wrappers(record: Record, number: int) -> list[str]:
    """The programs above this rank that would die of a signal."""
    return [name for name, survived in record.wrappers.items() if number not in survived]
