"""Shows information once for the job, and warnings and errors from every rank, marked with the rank."""

import os

from lightning_distinit import session
from lightning_distinit.launch import exports
from lightning_distinit.logs import with_logging, with_loguru
from lightning_distinit.logs.prefix import RankPrefix


def configure_logging() -> None:
    """Set up ``logging`` and loguru for this rank, before any Trainer exists.

    On ranks other than 0, INFO and SUCCESS become DEBUG, and messages begin with ``[rank N]``. Sinks,
    formats and patchers stay as they are. ``AffinityDDPStrategy`` does this by itself.
    """
    launch = session.current().detect_launch()
    inherited = os.environ.get("RANK", "") if exports.is_exported(os.environ, "RANK") else ""
    # A rank's own children, such as loader workers, log as that rank.
    configure_for(int(inherited) if inherited.isdecimal() and not launch.is_external else launch.rank)


def configure_for(rank: int) -> None:
    own = session.current()
    if own.log_prefix is None:
        own.log_prefix = RankPrefix()
        own.undo.callback(setattr, own.log_prefix, "rank", 0)
    prefix = own.log_prefix
    was_marking, prefix.rank = prefix.rank != 0, rank
    with_logging.soften_autotuner(own.undo)
    if rank and own.is_first("logging filter"):
        with_logging.install(own.undo, prefix)
    if rank or was_marking:
        with_loguru.install(own.undo, prefix)
