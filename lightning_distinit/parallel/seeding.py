"""Seeds Python, NumPy and torch."""

import random
from contextlib import suppress
from dataclasses import dataclass

from lightning_distinit import session
from lightning_distinit.errors import shorten
from lightning_distinit.integers import check_index
from lightning_distinit.parallel.world import get_rank

#: NumPy's global generator takes no larger seed, and torch's CPU generator ignores the higher bits.
_SEEDS = 2**32
#: ``_SEEDS`` over the golden ratio, whose multiples stay further apart than those of any other number.
_SPACING = 0x9E3779B9


@dataclass(frozen=True)
class OwnSeed:
    """A call of ``set_seed`` that gives ranks different seeds. Without a coordinate, the rank decides."""

    seed: int
    coordinate: int | None

    def derived(self) -> int:
        return derive(self.seed, get_rank() if self.coordinate is None else self.coordinate)

    def apply(self) -> int:
        seed = self.derived()
        session.current().own_seed = self, seed
        return _seed_all(seed)

    def suspend(self, shared: int) -> None:
        """Apply a seed that all ranks share. This call still counts as the latest, for the next run."""
        session.current().own_seed = self, _seed_all(shared)


def set_seed(seed: int, *, per_rank: bool = False, coordinate: int | None = None) -> int:
    """Seed Python, NumPy (if installed) and torch on every device. Returns the seed that they got.

    By default that is ``seed`` itself. ``per_rank`` derives a different seed for each rank, and
    ``coordinate``, such as ``layout.coordinate("data")``, a different one for each coordinate.
    """
    seed = check_index("seed", seed, _SEEDS, "a seed")
    if not isinstance(per_rank, bool):
        raise ValueError(f"per_rank={shorten(repr(per_rank))} is no switch. Pass True or False.")
    if per_rank and coordinate is not None:
        raise ValueError(f"per_rank=True and coordinate={coordinate!r} contradict each other. Pass only one.")
    if coordinate is not None:
        coordinate = check_index("coordinate", coordinate, _SEEDS, "a coordinate")
    return OwnSeed(seed, coordinate).apply() if per_rank or coordinate is not None else _seed_all(seed)


def own_seed_in_force() -> OwnSeed | None:
    """The latest call that gave ranks different seeds, unless torch has been seeded otherwise since."""
    import torch

    call, seed = session.current().own_seed or (None, None)
    return call if seed == torch.initial_seed() else None


def _seed_all(seed: int) -> int:
    import torch

    random.seed(seed)
    torch.manual_seed(seed)
    with suppress(ImportError):
        import numpy

        numpy.random.seed(seed)
    return seed


def derive(seed: int, index: int) -> int:
    """Map each seed to a range of consecutive seeds, far from nearby seeds' ranges and from small seeds.

    A hash would not do: among 100,000 ranks, two would more likely than not get the same 32 bits.
    """
    return ((seed + 1) * _SPACING + index) % _SEEDS
