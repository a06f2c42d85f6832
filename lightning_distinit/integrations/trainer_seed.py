"""Makes each rank's own seed hold under a Trainer, which applies ``seed_everything``'s at each start."""

import os
import random
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_distinit.compat import lightning_data, lightning_restart, lightning_samplers
from lightning_distinit.compat.patching import patch
from lightning_distinit.consistency import loaders
from lightning_distinit.integrations.trainer_run import TrainerRun
from lightning_distinit.parallel import seeding
from lightning_distinit.resume.generators import Generators, get_states, global_generators, set_states

_OWN_ORDER = (
    "set_seed has given each rank its own random numbers, and {name} chooses its own order. If it shuffles"
    " with the global generators and then takes this rank's share, samples are repeated and left out."
    " Shuffle with a generator that has the same seed on every rank, such as random.Random(seed + epoch)."
    " If it does so already, or doesn't shuffle, nothing is wrong."
)


class TrainerSeed:
    """For one run, from when its ranks have joined.

    The ranks keep Lightning's seed while they set up the model and split the data. They take their own just
    before the first loader's iterator is made, from which its workers get theirs. Whatever decides the data
    after that draws from other generators, which are the same on all ranks.
    """

    def __init__(self, run: TrainerRun, call: seeding.OwnSeed, *, warns: bool) -> None:
        self._run, self._call, self._warns = run, call, warns
        self._trainer: Any = run.trainer
        self._shared = None if torch.initial_seed() == call.derived() else torch.initial_seed()
        """The seed that Lightning has applied, if any."""
        self._hook, self._loaders = "", 0
        """The latest hook that was asked for loaders, and how many it has given so far."""
        self._patches: dict[str, ExitStack] = defaultdict(lambda: run.undo.enter_context(ExitStack()))
        """Of each hook's present loaders. They must not keep earlier ones alive."""
        lightning_samplers.around_loader_hooks(run.undo, run.trainer, self._make_loaders)
        lightning_restart.around_fit_loop(run.undo, run.trainer, self._run_fit_loop)
        if not run.is_nested:
            run.undo.callback(self._end)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the strategy doesn't need it.

    def on_dataloader(self, loader: Any) -> None:
        """Once a hook or a checkpoint has set another seed, that one stays."""
        if not (self._is_due() or self._is_own()):
            return
        state, self._loaders = self._trainer.state, self._loaders + 1
        generators = _seeded(self._common_seed(self._epoch(), self._trainer.training, self._loaders))
        if self._is_due() and (state.fn != "fit" or self._trainer.training):
            set_states(generators, get_states(global_generators()))  # So it draws what it would have drawn.
            self._call.apply()
        undo = self._patches[self._hook]
        if self._loaders == 1:  # No earlier, as a script may call the hook only to count batches.
            undo.close()
        if lightning_samplers.around_draw(undo, loader, partial(_draw, generators)):
            # A checkpoint has the state of each generator that a loader holds.
            patch(undo, loader, "_shared_generators", generators)
        elif self._warns and self._shared is not None and self._trainer.world_size > 1:
            self._warn_of_own_order(loader)

    def _warn_of_own_order(self, loader: Any) -> None:
        """Its draws can't be shared, as they may just as well be meant to differ between the ranks."""
        if (chooser := loaders.chooser_of_order(loader)) is None or not self._trainer.is_global_zero:
            return
        is_in_workers = getattr(loader, "num_workers", 0) and chooser is getattr(loader, "dataset", None)
        if not (is_in_workers and os.environ.get("PL_SEED_WORKERS") == "1"):  # Those differ without us too.
            self._run.session.warn_once(_OWN_ORDER.format(name=type(chooser).__name__), key="own order")

    def _make_loaders(self, hook: str, original: Callable[[], Any]) -> Any:
        self._hook, self._loaders = hook, 0
        if self._shared is None or not self._is_own():
            return original()
        with _drawing_from(_seeded(self._common_seed(self._epoch(), hook))):
            return original()

    def _run_fit_loop(self, original: Callable[[], None]) -> None:
        """The learning rate finder sets up the loaders, and then puts the generators back as they were."""
        if self._is_due() and lightning_data.loaders_of(self._trainer, lightning_data.TRAINING):
            self._call.apply()
        original()

    def _end(self) -> None:
        """As without us, the ranks draw alike after the run, so that the script can split data again."""
        if self._shared is not None and (self._is_due() or torch.initial_seed() == self._call.derived()):
            self._call.suspend(self._common_seed("end"))

    def _is_due(self) -> bool:
        return torch.initial_seed() == self._shared

    def _is_own(self) -> bool:
        """A checkpoint may have brought it back."""
        return torch.initial_seed() == self._call.derived() or seeding.own_seed_in_force() is not None

    def _epoch(self) -> int:
        """A resumed fit makes its loaders in a later epoch, unless it reloads them."""
        return int(self._trainer.current_epoch) if self._trainer.reload_dataloaders_every_n_epochs else 0

    def _common_seed(self, *purpose: object) -> int:
        seed = self._call.seed if self._shared is None else self._shared
        return zlib.crc32(repr((seed, *purpose)).encode())


def _seeded(seed: int) -> Generators:
    return {
        "python": random.Random(seed),
        "numpy": np.random.RandomState(seed),
        "torch": torch.Generator().manual_seed(seed),
    }


def _draw(generators: Generators, original: Callable[[], None]) -> None:
    """Lightning deals out what a sampler draws, which works only if every rank draws the same."""
    with _drawing_from(generators):
        torch.empty((), dtype=torch.int64).random_()  # A loader draws its workers' seed first.
        original()


@contextmanager
def _drawing_from(generators: Generators) -> Iterator[None]:
    """Let these stand in for the global generators."""
    own = get_states(global_generators())
    set_states(global_generators(), get_states(generators))
    try:
        yield
    finally:
        set_states(generators, get_states(global_generators()))
        set_states(global_generators(), own)
