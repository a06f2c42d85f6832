"""Reads the launch from the environment, with the standard library alone."""

import os

from lightning_distinit.launch.detection import detect
from lightning_distinit.launch.process import inspect_process
from lightning_distinit.launch.record import Launch

__all__ = ["Launch", "current_launch", "detect"]


def current_launch() -> Launch:
    """The launch that this process's variables describe."""
    return detect(os.environ, inspect_process(os.environ))
