"""Makes the L2 trial fit into a test."""

from functools import partial

from lightning_distinit.gpu import l2_plan, l2_trial


def shorten_the_trial():
    """The first round starts at step 2, and each later one 20 steps after the last."""
    l2_trial.Plan = partial(l2_plan.Plan, start=2, block_steps=10)
    for name, value in {"_SHARE": 0.05, "_WORST_SLOWDOWN": 0, "_SECONDS_IN_CALLS": 0}.items():
        assert hasattr(l2_plan, name)
        setattr(l2_plan, name, value)
