"""The logging rules, for loguru. They are a patcher, which runs before any sink looks at a record's level."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from lightning_distinit.compat import loguru_core
from lightning_distinit.logs.prefix import RankPrefix

_FALSE = ("0", "false", "no", "n", "nok", "nah", "off")  # As loguru reads its own variables.


@dataclass(frozen=True)
class _Patcher:
    """Calls the user's own patcher, and then marks and demotes the record."""

    prefix: RankPrefix
    debug: Any
    users: Callable[[Any], None] | None

    def __call__(self, record: Any) -> None:
        if self.users is not None:
            self.users(record)
        if self.prefix.rank:
            record["message"] = self.prefix.add_to(record["message"])
            level = record["level"]
            if level.name in ("INFO", "SUCCESS"):
                level.name, level.no, level.icon = self.debug.name, self.debug.no, self.debug.icon


def install(undo: ExitStack, prefix: RankPrefix) -> None:
    from loguru import logger

    debug = logger.level("DEBUG")
    loguru_core.wrap_patcher(undo, logger, _Patcher, lambda users: _Patcher(prefix, debug, users))
    # The default handler shows DEBUG, and so would show all that we demote. If loguru's own start-up is
    # switched off, the first handler is the user's.
    if os.environ.get("LOGURU_AUTOINIT", "1").lower() not in _FALSE and "LOGURU_LEVEL" not in os.environ:
        loguru_core.set_default_level(undo, logger, (logger.level("INFO") if prefix.rank else debug).no)
