"""What the zygote and the fork server import once, so that the ranks that they fork need not.

Each rank still imports its own front end, since that registers strategies and notes torch's thread count.
"""

import gc

import omegaconf  # noqa: F401

import tests.support.preload_libraries  # noqa: F401

# isort: split
import lightning_distinit.integrations.torch
import lightning_distinit.integrations.trainer_strategy  # noqa: F401

gc.freeze()
