"""Runs the doctor as one rank of a job, from reading the launch to exiting."""

import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from lightning_distinit.doctor import privacy
from lightning_distinit.doctor.output import Output
from lightning_distinit.doctor.probes import host, slurm_job
from lightning_distinit.doctor.probes.nccl_log import NcclLog
from lightning_distinit.doctor.progress import Progress
from lightning_distinit.doctor.recorder import Recorder
from lightning_distinit.doctor.records import Record
from lightning_distinit.doctor.wording import printable
from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import Launch


@dataclass(frozen=True)
class Settings:
    """The command-line options that every rank needs."""

    timeout: float
    json: bool = False
    html: str | None = None


def run(launch: Launch, settings: Settings, *, is_spawned: bool = False) -> NoReturn:
    """Exit the process at the end, because the main thread may still be stuck in a collective."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Silences warnings about closed stores.
    output = Output(settings.json, settings.html)
    recorder = Recorder(_first_record(launch))
    if slurm_job.own_job():
        recorder.update(**slurm_job.signal_path(is_spawned=is_spawned))
    progress = Progress(is_enabled=launch.rank == 0)
    progress.show([recorder.record], 0)
    host.allow_more_files(32 + 2 * launch.world_size)
    try:
        from lightning_distinit.doctor import dry_run
        from lightning_distinit.doctor.watchdog import Watchdog
        from lightning_distinit.integrations import script

        launch = launch if is_spawned else script.read_launch(None)
    except Exception as error:
        progress.clear()
        recorder.update(error=_describe(error))
        if launch.local_rank:  # Ranks need torch to share records, so each node's first rank reports.
            print(printable(f"distinit: rank {launch.rank}: {recorder.record.error}"), file=sys.stderr)
        _exit(1 if launch.local_rank else output.report([recorder.record]))

    log = NcclLog()
    recorder.begin_stage("device")
    watchdog = Watchdog(launch, recorder, settings.timeout, progress)

    def run_watchdog() -> None:
        status = 1
        try:
            status = watchdog.run(output.report)
        except BaseException:
            traceback.print_exc()
        finally:
            with suppress(OSError):
                log.close(has_failed=status != 0)
            _exit(status)

    thread = threading.Thread(target=run_watchdog, name="distinit-watchdog")
    thread.start()
    try:
        dry_run.run(launch, recorder, log, settings.timeout)
    except Exception as error:
        recorder.update(error=_describe(error), network=log.network())
    thread.join()
    raise AssertionError("the watchdog ends the process")


def report_launch_error(error: LaunchError, settings: Settings) -> int:
    """Report from a process that can't tell which rank it is, and return the exit status."""
    records = [Record(0, 1, socket.gethostname(), error=_describe(error))]
    return Output(settings.json, settings.html).report(records)


def _first_record(launch: Launch) -> Record:
    return Record(
        launch.rank,
        launch.world_size,
        socket.gethostname(),
        host.boot_id(),
        launcher=launch.launcher,
        reason=launch.reason,
        launch_variables=privacy.launch_variables(launch.variables),
        local_rank=launch.local_rank,
        node_rank=launch.node_rank,
        num_nodes=launch.num_nodes,
        address=launch.main_address or "",
        port=launch.main_port,
        variables=privacy.collective_variables(os.environ),
        **host.limits(),
    )


def _describe(error: Exception) -> str:
    text = " ".join(str(error).partition("\nException raised from")[0].split())
    return privacy.redact(text if isinstance(error, LaunchError) else f"{type(error).__name__}: {text}", 700)


def _exit(status: int) -> NoReturn:
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(status)
