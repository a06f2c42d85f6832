"""The logging rules, for the standard library's ``logging``.

They are a filter on each logger, so they hold for every handler, whenever it is added and whether or not
its logger propagates (Lightning's don't). The record factory attaches the filter on a logger's first use.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from lightning_distinit.compat import interpreter
from lightning_distinit.logs.prefix import RankPrefix

_INFORMATION = (logging.INFO, 25)  # 25 is SUCCESS, where it comes from loguru.
_INDUCTOR = "torch._inductor.select_algorithm"
_FALLBACK = re.compile(r"Ignoring this choice|for benchmark choice|defaulting to extern kernels")
_BROKEN_GPU = re.compile(r"illegal memory access|unrecoverable")


def install(undo: ExitStack, prefix: RankPrefix) -> None:
    rank_filter = partial(_apply_rules, prefix)

    def add_filter(record: logging.LogRecord) -> None:
        if (logger := _logger_of(record)) is not None:
            _add_filter(undo, logger, rank_filter)

    interpreter.on_log_record(undo, add_filter)


def soften_autotuner(undo: ExitStack) -> None:
    _add_filter(undo, logging.getLogger(_INDUCTOR), _soften_autotuner)


def _add_filter(undo: ExitStack, logger: logging.Logger, added: Callable[[logging.LogRecord], bool]) -> None:
    if added not in logger.filters:
        logger.addFilter(added)
        undo.callback(logger.removeFilter, added)


def _soften_autotuner(record: logging.LogRecord) -> bool:
    """Inductor logs an error for each kernel that it tries and can't use, and then uses another."""
    if record.levelno == logging.ERROR:
        text = f"{record.msg} {record.args}"
        if _FALLBACK.search(text) and not _BROKEN_GPU.search(text):
            record.levelno, record.levelname = logging.WARNING, "WARNING"
    return True


def _apply_rules(prefix: RankPrefix, record: logging.LogRecord) -> bool:
    logger = _logger_of(record)
    if prefix.rank == 0 or logger is None:
        return True
    if not isinstance(record.msg, dict):  # Structured loggers need their dictionary as it is.
        record.msg = prefix.add_to(str(record.msg))
    if record.levelno not in _INFORMATION:
        return True
    record.levelno, record.levelname = logging.DEBUG, "DEBUG"
    if logger.isEnabledFor(logging.DEBUG):
        return True
    # A handler with no level would still print it. Only those that ask for DEBUG get it.
    for owner in _chain(logger):
        for handler in owner.handlers:
            if (handler.level or owner.getEffectiveLevel()) <= logging.DEBUG:
                handler.handle(record)
    return False


def _chain(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _logger_of(record: logging.LogRecord) -> logging.Logger | None:
    logger = logging.root if record.name == "root" else logging.root.manager.loggerDict.get(record.name)
    return logger if isinstance(logger, logging.Logger) else None
