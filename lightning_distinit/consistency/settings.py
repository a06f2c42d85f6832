"""A rank's optimizer settings and hyperparameters, as text that is the same wherever the value is."""

import re
import sys
from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from dataclasses import is_dataclass
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np
import torch

from lightning_distinit.consistency.exchange import digest
from lightning_distinit.consistency.findings import OPTIMIZER

_MOST_SETTINGS, _LONGEST_LIST, _LONGEST_TEXT, _DEPTH = 1000, 64, 60, 6
#: A name with one of these words says where a rank runs, and so does all that is listed under it.
_OWN_WORD = re.compile(
    r"\b((rank|seed|device|gpu|cuda|cpu|host|hostname|master)s?|paths|dirs|random state)\b"
)
#: These say so only as a name's last word: ``data_path`` does, and ``drop_path_rate`` doesn't.
_OWN_ENDING = re.compile(
    r"((dir|\bdirectory|\bfolder|path|file|filename|\broot|\burl|\baddr|\baddress|\bport|\bpid|\buuid"
    r"|\b(node|worker|thread|process|shard|main|run|job|task|exp|experiment|version|tag|log|logger|wandb))s?"
    r"( (name|id|idx|index)s?)?|^((datamodule )?hparams )?((config|cfg|args) )?(name|id))$"
)
_TIME = re.compile(r"\b(time|timestamp|date)$")
#: A path, a device, or a time of day.
_OWN_TEXT = re.compile(r"/|^cuda:|\d\d[-_:.]?\d\d[-_:.]?\d\d")


def of_optimizers(optimizers: Sequence[Any], only: Collection[str] | None = None) -> dict[str, str]:
    """Groups are matched by their number, and so only between ranks that have equally many."""
    found = {}
    for number, optimizer in enumerate(optimizers):
        name = OPTIMIZER + (f" {number + 1} of {len(optimizers)}" if len(optimizers) > 1 else "")
        found[name] = type(optimizer).__name__
        groups = optimizer.param_groups
        for index, group in enumerate(groups[:_LONGEST_LIST]):
            where = f" in group {index + 1} of {len(groups)}" if len(groups) > 1 else ""
            for key in only or getattr(optimizer, "defaults", None) or ["lr"]:
                value = group.get(key)
                if isinstance(value, torch.Tensor) and value.numel() == 1:
                    value = value.item()
                if key in group and (text := _as_text(value)):
                    found[f"{name}'s {key}{where}"] = text
    return found


def of_values(values: object, prefix: str = "") -> dict[str, str]:
    """The plain values in nested dictionaries, namespaces and configs. It calls no code of the user's."""
    return dict(islice(_flatten(values, prefix, _DEPTH), _MOST_SETTINGS))


def _flatten(value: Any, name: str, depth: int) -> Iterator[tuple[str, str]]:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        value = omegaconf.OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Namespace) or (is_dataclass(value) and not isinstance(value, type)):
        value = getattr(value, "__dict__", {})
    if isinstance(value, dict):
        for key, part in islice(dict.items(value), _MOST_SETTINGS) if depth else ():
            if isinstance(key, str | int) and not _OWN_WORD.search(_words(str(key))):
                yield from _flatten(part, f"{name}.{key}" if name else str(key), depth - 1)
    elif not _is_own(name, value) and (text := _as_text(value)):
        yield name, text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}... ({digest(text)})"


def _is_own(name: str, value: object) -> bool:
    """A float is no place and no name, even under a name such as ``drop_path``."""
    words = _words(name)
    return bool(_TIME.search(words) or (_OWN_ENDING.search(words) and not isinstance(value, float)))


def _words(name: str) -> str:
    return " ".join(re.findall("[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _as_text(value: Any, depth: int = _DEPTH) -> str | None:
    """``None`` for what can't be compared. The last digits of a float may come from the hardware."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Enum):
        return str(value.name)
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str):
        return None if _OWN_TEXT.search(value) else str.__repr__(value)
    if value is None or type(value) in (bool, int):
        return repr(value)
    if type(value) in (list, tuple) and len(value) <= _LONGEST_LIST and depth:
        parts = [_as_text(one, depth - 1) for one in value]
        return None if None in parts else f"[{', '.join(map(str, parts))}]"
    return None
