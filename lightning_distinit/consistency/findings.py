"""The rules: pure functions from what the ranks have reported to what the user is told. Loads no torch."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lightning_distinit.consistency.comparison import describe, differences, outliers
from lightning_distinit.errors import few, shorten
from lightning_distinit.ranges import name_ranks

#: What one rank reports on one topic. The values are hashable, and travel as JSON.
Facts: TypeAlias = Mapping[str, Any]
#: Each distinct report on a topic, with the ranks that have made it.
Reports: TypeAlias = Sequence[tuple[Facts, Sequence[int]]]

#: The start of the names of an optimizer's settings.
OPTIMIZER = "optimizer"
#: The names of a Trainer's loaders.
TRAINING_DATA = "the training data"
_EVALUATED = ("the validation data", "the test data", "the prediction data")
_MOST_SETTINGS = 4
#: Ranks with other hardware or thread counts round differently.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Finding:
    """One way in which the ranks disagree."""

    text: str
    keys: Sequence[str]
    """What it accounts for. It is not printed if earlier findings have accounted for all of these."""
    is_fatal: bool = False
    is_urgent: bool = False
    """Whether the job is about to hang, so that rank 0 may never get to print it."""


def start(reports: Reports) -> Iterator[Finding]:
    """The checkpoint's path alone may differ, as each node may have its own copy.

    A Trainer that loads none reports an empty path. If all do, they only go on from an earlier fit, which
    may have had more batches on some ranks.
    """
    found, paths = differences(reports), {facts.get("checkpoint") for facts, _ in reports if facts}
    if not found.keys() & {"position", "weights"} or paths == {""}:
        return
    starts: dict[object, tuple[str, list[int]]] = {}
    for facts, holders in reports:
        if place := facts.get("position"):
            if "checkpoint" in facts:
                place += f" of {facts['checkpoint']}" if facts["checkpoint"] else " with no checkpoint"
            if "position" not in found and "weights" in facts:
                place += f" with the weights {facts['weights']}"
            same = facts["position"] if "position" in found else facts.get("weights")
            starts.setdefault(same, (place, []))[1].extend(holders)
    yield Finding(
        f"The ranks would start from different points: {describe(dict(starts.values()), name_ranks)}."
        " They would mix gradients from different stages of training, and end at different times. Give"
        " every rank the same checkpoint, in a folder that all nodes can read.",
        ["start"],
        is_fatal=True,
    )


def checkpoint(reports: Reports) -> Iterator[Finding]:
    """For an evaluation. Copies of a checkpoint have other paths, and the shards of one other weights."""
    if {"path", "weights"} <= (found := differences(reports)).keys():
        yield Finding(
            f"The ranks evaluate different checkpoints: {describe(found['path'], name_ranks)}. Their results"
            " then mix several models. Give every rank the same ckpt_path.",
            ["checkpoint"],
        )


def settings(reports: Reports) -> Iterator[Finding]:
    found = {
        name: values
        for name, values in differences(reports).items()
        if name.startswith(OPTIMIZER) or not (_is_rank_number(values) or _is_for_first_ranks(values))
    }
    if not found:
        return
    listed = [f"{name} is {describe(values, name_ranks)}" for name, values in found.items()]
    drifts = any(name.startswith(OPTIMIZER) for name in found)
    harm = "their copies of the model drift apart" if drifts else "they are not running the same experiment"
    yield Finding(
        f"The ranks have different settings: {'. Also, '.join(listed[:_MOST_SETTINGS])}."
        + (
            f" They also differ in {few(list(found)[_MOST_SETTINGS:], 8)}."
            if len(found) > _MOST_SETTINGS
            else ""
        )
        + f" The ranks average their gradients, but {harm}. Choose each value once, such as on rank 0, and"
        " broadcast it. A scheduler that follows a metric needs that metric averaged over the ranks.",
        [*found, *["weights"] * drifts],
    )


def data(reports: Reports) -> Iterator[Finding]:
    """Each name is a loader's, then a colon, and then ``length``, ``split``, ``seed`` or ``order``.

    A finding on the training data accounts for the other loaders too, but none of theirs accounts for it.
    """
    explained = set()
    for name, values in differences(reports).items():
        loader, _, aspect = name.rpartition(":")
        if loader in explained:
            continue
        explained.add(loader)
        aspect = aspect.partition(" ")[0]
        keys = [f"data {aspect} {one}" for one in (loader, *_EVALUATED * (loader == TRAINING_DATA))]
        if aspect == "length":
            text = (
                f"The length of {loader} differs between the ranks: {describe(values, name_ranks)}. Each rank"
                " takes its share of what should be one data set, so samples are left out or repeated, and"
                " the job may hang at the end of an epoch. Give every rank the same data, and seed any"
                " random filtering. If each rank has data of its own, use no distributed sampler"
                " (use_distributed_sampler=False)."
            )
        elif aspect == "split":
            harm = "Each rank takes its share of other data, so samples are left out or repeated."
            if loader == TRAINING_DATA:
                harm = "One rank's validation samples are then trained on by another."
            elif loader not in _EVALUATED:  # A script's loaders have no names, so their lengths must do.
                harm += " If it is training data, one rank may train on another's validation samples."
                length = reports[0][0].get(f"{loader}:length")
                keys = [f"data split of {length}"]
            text = (
                f"The ranks have split their data differently: {loader} holds other samples on"
                f" {_against_the_rest(values)}. {harm} Give the split a seed, as in"
                " random_split(..., generator=torch.Generator().manual_seed(0))."
            )
        elif aspect == "order":
            text = (
                f"The ranks shuffle {loader} with different seeds: its sampler has drawn another order on"
                f" {_against_the_rest(values)}. Each rank takes its share of its own order, so each epoch"
                " repeats some samples and leaves out others. Call seed_everything with the same seed on"
                " every rank, or give the sampler a generator with such a seed."
            )
            keys = [f"data seed {loader}"]
        else:
            text = (
                f"The ranks shuffle {loader} with different seeds: {describe(values, name_ranks)}. Their"
                " shares overlap, so each epoch repeats some samples and leaves out others. Give"
                " seed_everything or the sampler the same seed on every rank. For noise that differs between"
                " ranks, then call lightning_distinit.set_seed(seed, per_rank=True)."
            )
        yield Finding(text, keys)


def metrics(reports: Reports) -> Iterator[Finding]:
    """Each value is a tuple of names, in the order in which Lightning reduces them."""
    for values in differences(reports).values():
        same = next(n for n in range(max(map(len, values))) if len({one[n : n + 1] for one in values}) > 1)
        shown: dict[str, list[int]] = {}
        for names, holders in values.items():
            rest = few([shorten(repr(name)) for name in names[same:]]) or "nothing"
            shown.setdefault(rest, []).extend(holders)
        is_uneven = len(set(map(len, values))) > 1
        after = f" after {shorten(repr(next(iter(values))[same - 1]))}," if same else ""
        yield Finding(
            f"The ranks log different metrics with sync_dist=True:{after} {describe(shown, name_ranks)}."
            " Lightning pairs the ranks' values by their order and not by name, so it mixes up different"
            f" metrics{', and the job may hang' * is_uneven}. Log the same names in the same order on every"
            " rank, or leave out sync_dist=True for a rank's own metrics.",
            sorted({f"metric {name}" for names in values for name in names[same : same + 1]}),
            is_urgent=is_uneven,
        )


def monitored(reports: Reports) -> Iterator[Finding]:
    """Each name is a callback's, then a colon, and then its metric's."""
    for name, values in differences(reports).items():
        values = _merged(values, lambda one, other: _is_near(one, other, _ROUNDING * abs(one)))
        if len(values) > 1:
            callback, _, metric = name.partition(":")
            yield Finding(
                f"{callback} monitors {metric!r}, which differs between the ranks: {_numbers(values)}. Each"
                " rank judges the model by its own share of the data, so the ranks can disagree on when to"
                " stop and on best_model_path, which may then name a missing file. Log it with"
                " sync_dist=True.",
                [f"monitored {metric}"],
            )


def folders(reports: Reports) -> Iterator[Finding]:
    """A rank reports a folder only once it holds files."""
    for name, values in differences(reports).items():
        if all(len(holders) == 1 and _has_number(path, holders[0]) for path, holders in values.items()):
            continue
        yield Finding(
            f"The run's files are split over several folders: {name} is {describe(values, name_ranks)}."
            " Whatever reads one folder, such as a resumed job, misses the other ranks' files. Name the"
            " folder for something that all ranks share, such as the job's id, and not for the time.",
            ["folders"],
        )


def weights(reports: Reports) -> Iterator[Finding]:
    """Each value is a tensor's fingerprint, and how far rounding alone could have moved it."""
    merged = {
        name: _merged(values, lambda one, other: _is_near(one[0], other[0], one[1]))
        for name, values in differences(reports).items()
    }
    found = {name: values for name, values in merged.items() if len(values) > 1}
    if not found:
        return
    first, *others = found
    where = _against_the_rest(found[first])
    more = f" In all, {len(found)} of the parameters differ." if others else ""
    yield Finding(
        f"The ranks' weights have drifted apart: {first} has other values on {where}.{more}"
        " Each rank now trains a different model, and a checkpoint holds only rank 0's. Look for code that"
        " changes a parameter or its gradient on some ranks only, that skips a step on some ranks, that"
        " bypasses DDP's forward, or that adds or unfreezes a parameter after DDP has wrapped the model.",
        ["weights"],
    )


#: By topic. A cause comes before its effects.
RULES: dict[str, Callable[[Reports], Iterator[Finding]]] = {
    rule.__name__: rule for rule in (start, checkpoint, settings, data, metrics, monitored, folders, weights)
}


def keys_at_stake(topic: str, facts: Facts) -> list[str] | None:
    """Once findings have accounted for these, the facts can tell nothing new. ``None`` if they always can."""
    if topic == "settings":
        return list(facts)
    if topic == "monitored":
        return [f"monitored {name.partition(':')[2]}" for name in facts]
    return [topic] if topic in ("folders", "weights") else None


def _is_rank_number(values: Mapping[str, list[int]]) -> bool:
    return all(holders == [int(value)] if value.isdecimal() else False for value, holders in values.items())


def _is_for_first_ranks(values: Mapping[str, list[int]]) -> bool:
    """Whether it is a switch such as ``verbose=rank == 0``, or one for the first rank of each node."""
    if values.keys() != {"True", "False"}:
        return False
    firsts = sorted(min(values.values(), key=min))
    size = sum(map(len, values.values()))
    return firsts == list(range(0, size, max(1, size // len(firsts))))


def _has_number(path: str, rank: int) -> bool:
    """Whether the path is named for its rank, as ``logs/rank_1``, ``version_1`` and ``logs/1`` are."""
    return bool(re.search(rf"(?:rank|version|/)[-_=]?0*{rank}(?:/|$)", path, re.IGNORECASE))


def _is_near(one: float, other: float, tolerance: float) -> bool:
    if math.isfinite(one) and math.isfinite(other):
        return abs(one - other) <= tolerance
    return str(one) == str(other)


def _merged(values: Mapping[Any, list[int]], is_same: Callable[[Any, Any], bool]) -> dict[Any, list[int]]:
    """With the values that are the same as the most common one counted as that."""
    common = max(values, key=lambda value: len(values[value]))
    merged: dict[Any, list[int]] = {}
    for value, holders in values.items():
        merged.setdefault(common if is_same(common, value) else value, []).extend(holders)
    return merged


def _numbers(values: Mapping[float, list[int]]) -> str:
    shown: dict[str, list[int]] = {}
    for value, holders in values.items():
        shown.setdefault(f"{value:.7g}", []).extend(holders)
    return describe(shown, name_ranks)


def _against_the_rest(values: Mapping[Any, list[int]]) -> str:
    majority = max(values.values(), key=len)
    return f"{name_ranks(outliers(values))} than on {name_ranks(majority)}"
