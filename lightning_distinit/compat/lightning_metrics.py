"""Running metrics, which neither Lightning nor torchmetrics puts in a checkpoint."""

import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields
from itertools import islice
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric, MetricCollection

from lightning_distinit.compat.lightning_bar_metrics import as_numbers

_LATEST_VALUES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_ENTRY_STATE = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")
#: What torchmetrics' Running and MinMaxMetric keep beside their declared states.
_WRAPPER_STATE = ("_num_vals_seen", "min_val", "max_val")
_MOST_BYTES, _BYTES_PER_VALUE, _LONGEST_CONTAINER = 2 * 1024 * 1024, 32, 256


def state_of(trainer: Any) -> dict[str, Any]:
    """This rank's metrics, as plain data. Those that can't be saved are ``None``. It runs no collective."""
    batches, connector, copy = trainer.fit_loop.epoch_loop, trainer._logger_connector, _Copier()
    latest = [getattr(connector, name) for name in _LATEST_VALUES]
    latest[-1] = as_numbers(latest[-1])
    logged = {
        "training": {key: copy(_entry_state(entry)) for key, entry in batches._results.items()},
        "validation": {key: copy(_entry_state(entry)) for key, entry in batches.val_loop._results.items()},
        "validation_steps": dict(batches.val_loop._seen_batches_per_dataloader),
        "latest": [dict(filter(None, map(copy, values.items()))) for values in latest],
    }
    states = {}
    for name, metric in _modules_of(trainer).items():
        if isinstance(metric, MetricCollection):
            list(metric.values(copy_state=False))  # Its members share states, and this renews the links.
        elif isinstance(metric, Metric) and (metric._update_count or vars(metric).keys() & _WRAPPER_STATE):
            states[name] = copy({key: getattr(metric, key) for key in _state_names(metric)})
    return {"logged": logged, "torchmetrics": states}


def lost_from(trainer: Any, state: dict[str, Any]) -> list[str]:
    """The names of the metrics that were not saved, or no longer fit their state."""
    modules, logged = _modules_of(trainer), state["logged"]
    lost = [key for key, saved in (logged["training"] | logged["validation"]).items() if saved is None]
    return lost + [name for name, one in state["torchmetrics"].items() if not _fits(modules.get(name), one)]


def restore(trainer: Any, state: dict[str, Any], lost: Collection[str]) -> None:
    """``lost`` must be the same on every rank, as computing a metric is a collective."""
    batches, device = trainer.fit_loop.epoch_loop, trainer.strategy.root_device
    logged, states = state["logged"], state["torchmetrics"]
    metrics = {name: one for name, one in _modules_of(trainer).items() if isinstance(one, Metric)}
    for metric in metrics.values():
        if metric._update_count:  # From the sanity check.
            metric.reset()
    for name in states.keys() - lost:
        vars(metrics[name]).update(_to(states[name], metrics[name].device), _computed=None)
    for results, name in ((batches._results, "training"), (batches.val_loop._results, "validation")):
        for key, saved in logged[name].items():
            if key in lost:
                continue
            values, attribute = _to(saved["state"], device), saved["arguments"]["metric_attribute"]
            # An empty metric may raise when Lightning computes it.
            if attribute in metrics and (attribute not in lost or "_computed" in values):
                values.setdefault("value", metrics[attribute])
            if "value" in values:
                _restore_entry(trainer, results, key, saved | {"state": values})
    batches.val_loop._seen_batches_per_dataloader.update(logged["validation_steps"])
    for name, values in zip(_LATEST_VALUES, logged["latest"], strict=True):
        getattr(trainer._logger_connector, name).update(_to(values, device))


def _modules_of(trainer: Any) -> dict[str, torch.nn.Module]:
    """The model's parts, and metrics that the model or a callback holds in an attribute, list or dict."""
    seen: set[torch.nn.Module] = set()
    found, kinds = dict(trainer.lightning_module.named_modules(seen)), Counter[str]()
    for owner in (trainer.lightning_module, *trainer.callbacks):
        kinds[kind := type(owner).__name__] += 1
        for name, value in vars(owner).items():
            parts = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            )
            for n, part in enumerate(islice(parts, _LONGEST_CONTAINER)):
                if isinstance(part, Metric | MetricCollection):
                    found.update(part.named_modules(seen, f"{kind}[{kinds[kind] - 1}].{name}[{n}]"))
    return found


def _state_names(metric: Metric) -> set[str]:
    return {*metric._defaults, "_update_count", *(vars(metric).keys() & _WRAPPER_STATE)}


def _fits(metric: object, state: dict[str, Any] | None) -> bool:
    if state is None or not isinstance(metric, Metric) or state.keys() != _state_names(metric):
        return False
    return all(
        default.shape == state[key].shape
        for key, default in metric._defaults.items()
        if isinstance(default, torch.Tensor) and default.numel() > 1
    )


def _entry_state(entry: Any) -> dict[str, Any]:
    meta, sync = entry.meta, entry.meta.sync
    arguments = {one.name: getattr(meta, one.name) for one in fields(meta) if one.name != "_sync"}
    state = {name: value for name in _ENTRY_STATE if (value := vars(entry).get(name)) is not None}
    return {
        "arguments": arguments | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "state": {name: value for name, value in state.items() if not isinstance(value, Metric)},
    }


def _restore_entry(trainer: Any, results: Any, key: str, saved: dict[str, Any]) -> None:
    result = sys.modules[type(results).__module__]
    meta = result._Metadata(**saved["arguments"])
    meta.sync = result._Sync(fn=trainer.strategy.reduce, **saved["sync"])
    state = saved["state"]
    entry = results[key] = result._ResultMetric(meta, isinstance(state["value"], torch.Tensor))
    vars(entry).update(state, meta=_RestoredArguments(meta, results, key))


class _RestoredArguments:
    """Gives way to the arguments of the next ``self.log``. Lightning would raise if the user changed one."""

    def __init__(self, meta: Any, results: Any, key: str) -> None:
        self._meta, self._results, self._key = meta, results, key

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_meta"), name)

    def __ne__(self, new: Any) -> bool:
        entry = self._results[self._key]
        is_same_reduction = new.reduce_fx.__name__ == self.reduce_fx.__name__  # Python's max, or torch's.
        if is_same_reduction and new.metric_attribute == self.metric_attribute:
            entry.meta = new
        else:
            self._results[self._key] = type(entry)(new, new.metric_attribute is None)
        return False


class _Copier:
    """Copies values as data that ``weights_only=True`` loads, up to a total size."""

    def __init__(self) -> None:
        self._room = _MOST_BYTES

    def __call__(self, value: Any) -> Any:
        """Returns ``None`` if the value is too large, or holds objects of other classes."""
        room = self._room
        with suppress(Exception):
            return self._copy(value)
        self._room = room
        return None

    def _copy(self, value: Any) -> Any:
        size = len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)
        self._room -= _BYTES_PER_VALUE + size
        if self._room < 0:
            raise OverflowError
        if isinstance(value, torch.Tensor) and _has_own_storage(value):
            return value.detach().as_subclass(torch.Tensor).clone()
        if isinstance(value, np.generic):
            return self._copy(value.item())
        if isinstance(value, str):
            return "".join(value)  # Without its subclass, such as an enum.
        if type(value) is dict:
            return dict(map(self._copy, value.items()))
        if type(value) in (list, tuple):
            return type(value)(map(self._copy, value))
        if value is None or type(value) in (bool, int, float, bytes):
            return value
        raise TypeError


def _has_own_storage(tensor: torch.Tensor) -> bool:
    """Subclasses such as ``DTensor`` only wrap other tensors."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _to(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, dict):
        return {key: _to(part, device) for key, part in value.items()}
    return type(value)(_to(part, device) for part in value) if isinstance(value, list | tuple) else value
