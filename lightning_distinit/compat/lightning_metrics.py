"""Running metrics, which neither Lightning nor torchmetrics puts in a checkpoint."""

import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

_LATEST_VALUES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_ENTRY_STATE = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")
_MOST_BYTES = 2 * 1024 * 1024


def logged_state(trainer: Any) -> dict[str, Any]:
    """What ``self.log`` has gathered on this rank during a fit. Reading it runs no collective."""
    batches, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    return {
        "training": {key: _entry_state(entry) for key, entry in batches._results.items()},
        "validation": {key: _entry_state(entry) for key, entry in batches.val_loop._results.items()},
        "validation_steps": dict(batches.val_loop._seen_batches_per_dataloader),
        "latest": [_copy(getattr(connector, name)) for name in _LATEST_VALUES],
    }


def restore_logged(trainer: Any, state: dict[str, Any]) -> None:
    batches, device = trainer.fit_loop.epoch_loop, trainer.strategy.root_device
    for results, name in ((batches._results, "training"), (batches.val_loop._results, "validation")):
        for key, saved in state[name].items():
            _restore_entry(trainer, results, key, _to(saved, device))
    batches.val_loop._seen_batches_per_dataloader.update(state["validation_steps"])
    for name, values in zip(_LATEST_VALUES, state["latest"], strict=True):
        getattr(trainer._logger_connector, name).update(_to(values, device))


def torchmetrics_state(module: torch.nn.Module) -> dict[str, dict[str, Any] | None]:
    """The states of a module's metrics, by name. Those that would bloat a checkpoint are ``None``."""
    states: dict[str, dict[str, Any] | None] = {}
    room = _MOST_BYTES
    for name, metric in module.named_modules():
        if isinstance(metric, MetricCollection):
            list(metric.values(copy_state=False))  # Its members share states, and this renews the links.
        elif isinstance(metric, Metric) and metric._update_count:
            state = {key: getattr(metric, key) for key in (*metric._defaults, "_update_count")}
            size = _size_of(state)
            states[name] = _copy(state) if size <= room else None
            room -= size if size <= room else 0
    return states


def restore_torchmetrics(module: torch.nn.Module, states: dict[str, dict[str, Any] | None]) -> list[str]:
    """Returns the names of those that start from nothing."""
    lost = []
    for name, metric in module.named_modules():
        if not isinstance(metric, Metric):
            continue
        if name not in states:
            if metric._update_count:  # From the sanity check.
                metric.reset()
        elif (state := states[name]) is not None and _fits(metric, state):
            vars(metric).update(_to(state, metric.device), _computed=None)
        else:
            lost.append(name)
    return lost


def _fits(metric: Metric, state: dict[str, Any]) -> bool:
    return state.keys() == {*metric._defaults, "_update_count"} and all(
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
        "state": _copy({name: value for name, value in state.items() if not isinstance(value, Metric)}),
    }


def _restore_entry(trainer: Any, results: Any, key: str, saved: dict[str, Any]) -> None:
    result = sys.modules[type(results).__module__]
    meta = result._Metadata(**saved["arguments"])
    meta.sync = result._Sync(fn=trainer.strategy.reduce, **saved["sync"])
    state = saved["state"]
    if "value" not in state:
        state["value"] = dict(trainer.lightning_module.named_modules()).get(meta.metric_attribute)
        if state["value"] is None:
            return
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
        if (new.reduce_fx, new.metric_attribute) == (self.reduce_fx, self.metric_attribute):
            entry.meta = new
        else:
            self._results[self._key] = type(entry)(new, new.metric_attribute is None)
        return False


def _size_of(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.nbytes
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sum(map(_size_of, parts))


def _copy(value: Any) -> Any:
    return _map(value, lambda tensor: tensor.detach().clone())


def _to(value: Any, device: torch.device) -> Any:
    return _map(value, lambda tensor: tensor.to(device))


def _map(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map(part, function) for key, part in value.items()}
    return type(value)(_map(part, function) for part in value) if type(value) in (list, tuple) else value
