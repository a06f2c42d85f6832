"""Loads pickled objects of 0.1.0, in a script that doesn't import the package itself."""

from pathlib import Path

import torch


def print_stored():
    path = Path(__file__).parents[1] / "data/release-0.1.0/objects.ckpt"
    layout, info, stream, strategy, plugin = torch.load(path, weights_only=False)["hyper_parameters"].values()
    print(layout.ranks("model"), info.rank, stream.stream, type(strategy).__name__, plugin.auto_requeue)
