"""The usual causes of a deadlock, each with its fix."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from lightning_distinit.compat import library_frames
from lightning_distinit.monitor.hang_report import RankGroup
from lightning_distinit.monitor.messages import Snapshot
from lightning_distinit.ranges import name_ranks

_EVEN_OUT = (
    "Give every rank the same number, for example with a DistributedSampler or a limit on the batches."
)
_MOST_COUNTS = 4


def likely_cause(snapshots: Mapping[int, Snapshot], groups: Sequence[RankGroup]) -> str:
    """For a job in which no rank is at work. A cause that leads to others comes before them."""
    causes = (_should_stop(snapshots), _uneven_batches(snapshots), _lone_call(snapshots, groups))
    return next((cause for found in causes for cause in found), "") or _unknown_cause(groups)


def _should_stop(snapshots: Mapping[int, Snapshot]) -> Iterator[str]:
    known = {rank: one.loop.should_stop for rank, one in snapshots.items() if one.loop.batch_counts}
    if 0 < sum(known.values()) < len(known):
        yield (
            f"trainer.should_stop is set only on {name_ranks(filter(known.get, known))}. Set it"
            " on every rank, for example to trainer.strategy.reduce_boolean_decision(stop, all=False)."
        )


def _uneven_batches(snapshots: Mapping[int, Snapshot]) -> Iterator[str]:
    passes: dict[str, dict[tuple[int, bool], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, one in sorted(snapshots.items()):
        for count in one.loop.batch_counts:
            passes[count.name][count.batches, count.is_final].append(rank)
    for name, counts in passes.items():
        fewest = min((batches for batches, is_final in counts if is_final), default=None)
        # Uneven evaluations are fine, unless a batch has a collective. A rank is then still in its pass.
        longer = [is_final for batches, is_final in counts if fewest is not None and batches > fewest]
        if longer and (name.startswith("epoch") or not all(longer)):
            parts = [
                f"{'' if is_final else 'at least '}{batches} on {name_ranks(ranks)}"
                for (batches, is_final), ranks in sorted(counts.items())
            ]
            shown = parts if len(parts) <= _MOST_COUNTS else [*parts[: _MOST_COUNTS - 1], "...", parts[-1]]
            yield f"The ranks have different numbers of batches in {name}: {', '.join(shown)}. {_EVEN_OUT}"


def _lone_call(snapshots: Mapping[int, Snapshot], groups: Sequence[RankGroup]) -> Iterator[str]:
    """A call that only some ranks make, unless an odder group is in a collective of the user's own."""
    for group in groups:
        if _is_users_collective(group):
            return
        call = group.site.call
        ranks = [rank for other in groups if other.site.call == call for rank in other.ranks]
        who = name_ranks(ranks)
        if len(ranks) == len(snapshots):
            continue
        if call == library_frames.SAVE:
            yield f"A checkpoint must be saved by a call on every rank, not only on {who}."
        elif call == library_frames.START:
            yield (
                f"A Trainer of several ranks must be run on every rank, not only on {who}. To test on one"
                " rank, do so in a script of its own."
            )
        elif call == library_frames.LOG_DIR:
            yield f"trainer.log_dir is a broadcast, so it must be read on every rank, not only on {who}."
        elif call == library_frames.METRIC:
            yield (
                f"{group.first.metric or 'A metric'} syncs when it is computed, so it must be computed on"
                f" every rank, not only on {who}. For one rank's own value, pass sync_on_compute=False."
            )
        elif call == library_frames.SYNC_DIST:
            yield _lone_metric(snapshots, group, who)


def _lone_metric(snapshots: Mapping[int, Snapshot], group: RankGroup, who: str) -> str:
    """Metrics pair up by their order, so the one at which a rank is stuck need not be the extra one."""
    others = {one.loop.synced_metrics for one in snapshots.values() if one.loop.batch_counts}
    extra = [name for name in group.first.loop.synced_metrics if any(name not in names for names in others)]
    if extra:
        return (
            f"{extra[0]!r} is logged with sync_dist=True, but not on every rank. Log it on every rank, or"
            " pass rank_zero_only=True in place of sync_dist=True."
        )
    if not (name := group.first.metric):
        return f"A metric with sync_dist=True must be logged on every rank, not only on {who}."
    return (
        f"{name!r} is being synced (sync_dist=True) only on {who}. Log it on every rank at the same steps. A"
        " progress bar or trainer.callback_metrics also syncs, if only some ranks read it at an epoch's end."
    )


def _is_users_collective(group: RankGroup) -> bool:
    return bool(group.operation and group.site.line) and not (group.site.call or group.site.via)


def _unknown_cause(groups: Sequence[RankGroup]) -> str:
    suspects = [one for one in groups if one.operation and one.site.call != library_frames.GRADIENTS]
    odd = next(iter([*filter(_is_users_collective, suspects), *suspects]), None)
    has_gradients = any(one.site.call == library_frames.GRADIENTS for one in groups)
    if len({(one.operation.partition(" ")[0], one.site) for one in groups}) == 1:
        return "Every rank must pass tensors of the same size and type to this collective."
    if odd is None:
        return f"Some ranks seem to have more batches than others. {_EVEN_OUT}"
    is_counted = any(one.first.loop.batch_counts for one in groups)
    return f"{odd.operation} must be called on every rank, not only on {name_ranks(odd.ranks)}." + (
        " This also happens if some ranks have fewer batches." if has_gradients and not is_counted else ""
    )
