"""Marks that skip a test where torch or Lightning is too old for it, and say what is missing."""

import os
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version


def _is_before(package, release):
    return Version(version(package)).release < Version(release).release


needs_fully_shard_on_cpu = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"),
    reason="This torch can't run fully_shard on CPUs: its CPU stream has no record_event.",
)
needs_named_gloo_threads = pytest.mark.skipif(
    _is_before("torch", "2.13"),
    reason="The test finds gloo's socket thread by its name. It has one in torch 2.13, and none in 2.6.",
)
needs_gloo_record = pytest.mark.skipif(
    _is_before("torch", "2.8" if "TORCH_FR_BUFFER_SIZE" in os.environ else "2.11"),
    reason="torch records gloo's collectives since 2.8, and before 2.11 only with TORCH_FR_BUFFER_SIZE=2000.",
)
needs_sigterm_broadcast = pytest.mark.skipif(
    _is_before("lightning", "2.5.2"),
    reason="Lightning broadcasts its SIGTERM flag before each step only since 2.5.2.",
)
needs_working_rich_bar = pytest.mark.skipif(
    _is_before("lightning", "2.6"), reason="The Rich bar of Lightning 2.4 raises with today's rich."
)
needs_versions_of_stored_configs = pytest.mark.skipif(
    _is_before("torch", "2.13") or _is_before("lightning", "2.6.6"),
    reason="The stored configs name every argument of torch 2.13's DDP and of Lightning 2.6.6's Trainer.",
)


def with_mark(cases, case, mark):
    """The cases for ``parametrize``, with a mark on one of them."""
    assert case in cases
    return [pytest.param(one, marks=mark) if one == case else one for one in cases]
