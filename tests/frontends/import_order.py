"""A script that imports Lightning first and the package second, and then uses a strategy's name."""

import lightning

import lightning_distinit  # noqa: F401

lightning.Trainer(accelerator="cpu", strategy="affinity_ddp")
