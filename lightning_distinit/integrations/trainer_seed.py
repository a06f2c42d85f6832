"""Makes each rank's own seed hold under a Trainer, which applies ``seed_everything``'s at each start."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_distinit.consistency import loaders
from lightning_distinit.parallel import seeding


@dataclass
class TrainerSeed:
    """For one run. It travels with the strategy to ranks that Lightning spawns.

    The ranks keep Lightning's seed while they set up the model and split the data. They take their own just
    before the first loader's iterator is made, from which its workers get theirs.
    """

    call: seeding.OwnSeed
    shared: int | None = None
    """The seed that was in force when the rank had started, if that was not its own."""

    def on_ranks_joined(self) -> None:
        if torch.initial_seed() != self.call.derived():
            self.shared = torch.initial_seed()

    def on_dataloader(self, trainer: Any, loader: object) -> None:
        """Once a hook or a checkpoint has set another seed, that one stays."""
        is_validation_of_fit = trainer.state.fn == "fit" and trainer.state.stage != "train"
        if torch.initial_seed() == self.shared and not is_validation_of_fit:
            self.call.apply()
        # Lightning deals out what such a sampler draws, which works only if every rank draws the same.
        shares = (trainer.strategy.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        for one in loaders.parts_of(loaders.distributed_sampler(loader, shares)):
            is_random = isinstance(one, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
            if is_random and vars(one).get("generator", False) is None:
                seed = seeding.derive(self.call.seed, -1 - trainer.current_epoch)
                vars(one)["generator"] = torch.Generator().manual_seed(seed)
