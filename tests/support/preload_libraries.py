"""The libraries that every rank needs. A benchmark of the package's own start preloads only these."""

import gc

import psutil  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401

import tests.support.model  # noqa: F401

gc.freeze()  # Or each child would copy the whole heap to collect it.
