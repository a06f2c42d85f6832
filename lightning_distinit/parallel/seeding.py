"""Seeds Python, NumPy and torch."""

import random
from contextlib import suppress

from lightning_distinit.errors import shorten
from lightning_distinit.integers import check_index
from lightning_distinit.parallel.world import get_rank

#: NumPy's global generator takes no larger seed, and torch's CPU generator ignores the higher bits.
_SEEDS = 2**32
#: ``_SEEDS`` over the golden ratio, whose multiples stay further apart than those of any other number.
_SPACING = 0x9E3779B9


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
    if per_rank:
        seed = derive(seed, get_rank())
    elif coordinate is not None:
        seed = derive(seed, check_index("coordinate", coordinate, _SEEDS, "a coordinate"))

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
