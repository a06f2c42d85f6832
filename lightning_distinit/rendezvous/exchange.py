"""Rounds in which each rank tells rank 0 something and gets an answer, or the error that stops them all."""

import json
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch.distributed import PrefixStore, ProcessGroup, Store

from lightning_distinit.errors import LaunchError, shorten
from lightning_distinit.launch import Launch
from lightning_distinit.launch.request import uneven_nodes
from lightning_distinit.ranges import format_ranges
from lightning_distinit.rendezvous.polling import pause_for, poll
from lightning_distinit.rendezvous.store import find_store, is_hosted_by_agent, open_store

_SECONDS_TO_HEAR = 5.0
_HINTS = {
    "slurm": " If this is a lone process in an interactive step, set DISTINIT_LAUNCHER=none.",
    "torchrun": " If RANK and WORLD_SIZE are left over from elsewhere, unset them.",
}
_PER_NODE_HINT = " Every node must run the script. To train on this one alone, set DISTINIT_LAUNCHER=none."
_NUMBERED_NODES_HINT = (
    " If you started one process on each node, for Lightning to start the ranks from, pass num_nodes and set"
    " DISTINIT_LAUNCHER=lightning."
)


class Rendezvous:
    """This rank's part in the rendezvous, on rank 0's store. Messages are JSON, never pickles.

    A store can outlive a rendezvous: torchrun keeps it across restarts, and we keep it between Trainers. So
    rank 0 draws a new name for each one, and publishes it under the rendezvous key until all have joined.
    """

    def __init__(self, launch: Launch, timeout: float, *, is_first: bool) -> None:
        """``is_first`` says that rank 0 has no store left from an earlier rendezvous."""
        self.pid = os.getpid()
        self.group: weakref.ref[ProcessGroup] | None = None
        """The latest default group that was made on this store."""
        self._launch, self._timeout = launch, timeout
        self._name_key = f"distinit/{launch.job}/open"
        self._name, self._round, self._groups, self._is_posted = "", 0, 0, False
        if launch.rank == 0 and not is_hosted_by_agent():
            self.handle = open_store(launch)
        else:
            key = self._name_key if launch.rank else None
            self.handle = find_store(launch, key, timeout, is_port_free=is_first and not is_hosted_by_agent())

    @property
    def name(self) -> str:
        """Empty until this rank has read it from the rendezvous key."""
        return self._name

    def new_store(self) -> Store:
        """A part of the store that nobody has used before, for a process group. All ranks must call this."""
        self._groups += 1
        return PrefixStore(f"distinit/{self._name}/group {self._groups}", self.handle.store)

    def exchange(self, message: object, decide: Callable[[list[Any]], Sequence[object]]) -> Any:
        """Rank 0 calls ``decide`` with all messages, by rank. A ``LaunchError`` there is raised on all."""
        self._round += 1
        if self._launch.rank == 0:
            return self._exchange_as_rank_0(message, decide)
        try:
            return self._exchange_with_rank_0(message)
        except LaunchError as error:
            with suppress(RuntimeError):  # Whoever stops first stops the rest.
                self.handle.store.compare_set(self._error_key, "", str(error))
                if self._is_posted:  # Rank 0 counts only those that it has heard from.
                    self.handle.store.add(self._key("heard", 0), 1)
            raise
        except RuntimeError as error:
            raise LaunchError(
                f"Lost the connection to rank 0 at {self._where} while the job was starting. Its output says"
                f" why it ended. ({shorten(str(error))})"
            ) from None

    def _exchange_as_rank_0(self, message: object, decide: Callable[[list[Any]], Sequence[object]]) -> Any:
        store, ranks = self.handle.store, range(self._launch.world_size)
        if self._round == 1:
            self._name = f"{len(ranks)}-{os.urandom(8).hex()}"
            store.set(self._name_key, self._name)
        self._post(message)
        keys = [self._key("from", rank) for rank in ranks]
        try:
            for _ in poll(self._timeout, self._describe_missing, announce=True):
                self._raise_posted_error()
                if store.check(keys):
                    break
            answers = decide([json.loads(text) for text in store.multi_get(keys)])
        except LaunchError as error:
            store.delete_key(self._name_key)
            store.compare_set(self._error_key, "", str(error))
            self._wait_until_heard(len(ranks) - len(self._missing()) - 1)
            raise
        store.delete_key(self._name_key)
        for rank in ranks[1:]:
            store.set(self._key("to", rank), json.dumps(answers[rank]))
        self._wait_until_heard(len(ranks) - 1)
        return json.loads(json.dumps(answers[0]))

    def _exchange_with_rank_0(self, message: object) -> Any:
        store, rank = self.handle.store, self._launch.rank
        self._is_posted = False
        for _ in poll(self._timeout, self._describe_missing, pollers=self._launch.world_size):
            if self._round == 1 and self._read_name():
                self._is_posted = False
            if not self._name:
                continue
            if not self._is_posted:
                self._post(message)
                self._is_posted = True
            if store.check([self._key("to", rank)]):
                answer = json.loads(store.get(self._key("to", rank)))
                with suppress(RuntimeError):  # Rank 0 may leave as soon as it has counted us.
                    store.add(self._key("heard", 0), 1)
                return answer
            self._raise_posted_error()
        raise AssertionError("poll() ends by raising")

    def _post(self, message: object) -> None:
        store, rank = self.handle.store, self._launch.rank
        store.append(self._key("posted", 0), f"{rank} ")  # type: ignore[attr-defined]
        store.set(self._key("from", rank), json.dumps(message))

    def _read_name(self) -> bool:
        """Whether rank 0 has published a new name. The last one may be that of an attempt that crashed."""
        store, rank, world_size = self.handle.store, self._launch.rank, self._launch.world_size
        # Unlike get(), this returns at once when the key has been deleted.
        name = store.compare_set(self._name_key, "none", "none").decode()
        if name in ("none", self._name):
            return False
        self._name = name
        if is_hosted_by_agent():  # torchrun vouches for the ranks, and an old name would contradict them.
            return True
        problem = ""
        if (size := name.partition("-")[0]) != str(world_size):
            if size.isdecimal() and (uneven := uneven_nodes(self._launch, int(size))):
                raise LaunchError(uneven)
            problem = f"rank 0 expects {size} ranks, but rank {rank} expects {world_size}"
        elif store.add(self._key("claims", rank), 1) > 1:
            problem = f"two processes both claim to be rank {rank}"
        if problem:
            fix = "Give each process its own rank and the same world size, and each job its own MASTER_PORT."
            raise LaunchError(f"At {self._where}, {problem}. {fix}")
        return True

    def _wait_until_heard(self, listeners: int) -> None:
        """The store ends with rank 0, which may be about to fail."""
        with suppress(LaunchError):
            for _ in poll(_SECONDS_TO_HEAR + 2 * pause_for(self._launch.world_size), str):
                if self.handle.store.add(self._key("heard", 0), 0) >= listeners:
                    return

    def _raise_posted_error(self) -> None:
        if self.handle.store.check([self._error_key]):
            raise LaunchError(self.handle.store.get(self._error_key).decode(errors="replace"))

    def _missing(self) -> list[int]:
        """One request, as every rank asks when the time is up. It can't block, as this rank has posted."""
        posted = set(self.handle.store.get(self._key("posted", 0)).split())
        return [rank for rank in range(self._launch.world_size) if b"%d" % rank not in posted]

    def _describe_missing(self) -> str:
        missing = (self._missing() if self._name else None) or [0]
        named = ", ".join(f"rank {rank}" for rank in missing[:8])
        if len(missing) > 8:
            named += f" and {len(missing) - 8} more ({shorten(format_ranges(missing[8:]))})"
        hint = _HINTS.get(self._launch.launcher, "") if len(missing) == self._launch.world_size - 1 else ""
        if self._launch.per_node and missing != [0]:
            hint = _PER_NODE_HINT
        used = dict(self._launch.variables)
        if {"RANK", "NODE_RANK"} <= used.keys() and "LOCAL_RANK" not in used and missing != [0]:
            hint = _NUMBERED_NODES_HINT  # RANK may count nodes, though WORLD_SIZE counts ranks.
        return f"{named} of {self._launch.world_size} to arrive at {self._where}.{hint}"

    def _key(self, kind: str, rank: int) -> str:
        return f"distinit/{self._name}/{self._round}/{kind}/{rank}"

    @property
    def _error_key(self) -> str:
        return f"distinit/{self._name}/error"

    @property
    def _where(self) -> str:
        return f"{self.handle.host}:{self.handle.port}"
