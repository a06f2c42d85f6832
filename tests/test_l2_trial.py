"""The choice of L2 fetch size: on a simulated GPU, and in a real Trainer with a stand-in for CUDA."""

import logging
import random
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from benchmarks.l2_trial import CASES, DRIVERS, Gpu, simulate
from lightning_distinit import AffinityDDPStrategy
from lightning_distinit.gpu.l2_plan import DEFAULT, Plan, next_plan
from lightning_distinit.gpu.l2_trial import Trial
from tests.support.fake_cuda import Driver
from tests.support.forked import bare_ranks, succeed
from tests.support.l2 import shorten_the_trial
from tests.support.model import Witness, loader, make_trainer


def test_noise_causes_no_switch():
    assert {simulate(CASES["no effect"], seed).size for seed in range(300)} == {64}


def test_a_fair_coin_switches_in_under_one_fit_of_a_thousand():
    """Sums the chances of all ways to win and lose, for one of the two candidates. Undecided counts too."""
    by_wins, switched = {0: (Plan(sizes=(32, DEFAULT)), 1.0)}, 0.0
    for _ in range(150):
        earlier, by_wins = by_wins, {}
        for wins, (plan, chance) in earlier.items():
            for has_won in (True, False):
                after = next_plan(plan, [[0.5 if has_won else 2] * 6, [1] * 6], 1, [32], coin=True)
                switched += chance / 2 * (after.choice == 32)
                if after.sizes:
                    by_wins[wins + has_won] = after, by_wins.get(wins + has_won, (None, 0))[1] + chance / 2
    assert 0 < 2 * (switched + sum(chance for _, chance in by_wins.values())) < 0.001


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("lag", [1, 8, 20])
def test_slow_sizes_cost_under_a_thousandth_wherever_the_fit_ends(driver, lag):
    results = [simulate(CASES["both 80% slower"], seed, driver=driver, lag=lag) for seed in range(10)]
    assert {one.size for one in results} == {64}
    assert 0.0003 < max(one.cost for one in results) < 0.001


@pytest.mark.parametrize(
    ("case", "size", "at_least"),
    [("32 saves 5%", 32, 28), ("32 saves 45%", 32, 39), ("128 saves 20%", 128, 39)],
)
def test_a_gain_is_found(case, size, at_least):
    sizes = [simulate(CASES[case], seed).size for seed in range(40)]
    assert set(sizes) <= {size, 64} and sizes.count(size) >= at_least


@pytest.mark.parametrize("seconds", [[], [0.5] * 3, [0.0] * 6])
def test_a_block_that_was_not_timed_loses(seconds):
    plan = next_plan(Plan(sizes=(32, DEFAULT)), [seconds, [1] * 6], 1, [32, 128], coin=True)
    assert plan.sizes == (128, DEFAULT)


def test_the_order_is_random_and_leaves_the_users_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, orders = states(), set()
    for _ in range(40):
        gpu = Gpu((1, 1), 0)
        trial = Trial(64, gpu.set_size, gpu.record_event, gpu.agree)
        trial.before_step(trial.plan.start + trial.plan.block_steps)
        orders.add(trial.plan.sizes)
    assert orders == {(32, DEFAULT), (DEFAULT, 32)}
    assert states() == before


class Sparse(Witness):
    """Its steps take ``seconds[size]`` on the stand-in GPU. It calls ``then`` after each."""

    def __init__(self, driver, seconds, then):
        super().__init__()
        self.driver, self.seconds, self.then = driver, seconds, then
        self.sizes, self.validation_sizes = [], set()

    @property
    def size(self):
        return self.driver.limits.get(self.global_rank, 64)

    def training_step(self, batch):
        self.sizes.append(self.size)
        self.driver.launch(self.seconds[self.size])
        self.then(self)
        return super().training_step(batch % 2)

    def validation_step(self, batch):
        if len(self.sizes) < 330:  # The last round begins at step 322.
            self.validation_sizes.add(self.size)


def on_fake_gpus():
    """The Trainer runs on CPUs, and only tells the trial that it has a GPU. GPU 0 stays the current one."""
    driver, start = Driver().install(), AffinityDDPStrategy.on_train_start

    def on_train_start(strategy):
        driver.use_current()
        driver.use(strategy.global_rank)
        with patch.object(AffinityDDPStrategy, "root_device", torch.device("cuda", strategy.global_rank)):
            start(strategy)

    AffinityDDPStrategy.on_train_start = on_train_start
    torch.cuda.is_available = lambda: False
    logging.basicConfig(level=logging.INFO)
    return driver


def train(driver, steps, seconds=None, then=lambda model: None, batches=50, **arguments):
    model = Sparse(driver, seconds or {32: 0.75, 64: 1, 128: 1.5}, then)
    trainer = make_trainer(max_epochs=-1, max_steps=steps, use_distributed_sampler=False, **arguments)
    try:
        trainer.fit(model, DataLoader(range(batches)), loader())
    except ZeroDivisionError:
        assert model.sizes[-1] == 32
    return model


def fit_in_many_ways():
    driver, found = on_fake_gpus(), {}

    def note(name, model):
        found[name] = model.sizes, model.size
        return model

    def capture(model):
        driver.is_capturing = len(model.sizes) % 37 == 0

    def refuse(model):
        driver.takes_limit = model.global_rank == 0 or len(model.sizes) < 40

    def lose_store(model):
        if model.size == 32:
            dist.Store.check = Mock(side_effect=dist.DistNetworkError("Connection was closed.\nTraceback"))

    def fail(model):
        return 1 / (model.size - 32)

    note("short", train(driver, 80))
    shorten_the_trial()
    model = note("gain", train(driver, 370, then=capture, limit_val_batches=1, val_check_interval=25))
    driver.is_capturing, rank = False, model.global_rank
    found["validation"] = model.validation_sizes
    note("next fit", train(driver, 10))
    note("raises", train(driver, 60, then=fail))
    note(
        "ends", train(driver, 60, then=lambda model: setattr(model.trainer, "should_stop", model.size == 32))
    )
    note("accumulates", train(driver, 42, accumulate_grad_batches=2))
    for size in (None, 64):
        note(size, train(driver, 42, strategy={"l2_fetch_granularity": size}))
    unguarded = {"failure_guard": False, "consistency_checks": False}
    seconds = {32: 0.75 + 0.5 * rank, 64: 1, 128: 1.25 - 0.5 * rank}
    note("differ", train(driver, 150, seconds, batches=30 + 7 * rank, strategy=unguarded))
    note("refuses", train(driver, 120, then=refuse))
    driver.takes_limit = True
    note("no store", train(driver, 60, then=lose_store, strategy=unguarded))
    return found, driver.syncs


@pytest.fixture(scope="module")
def ranks():
    return succeed(fit_in_many_ways, bare_ranks(2, CUDA_VISIBLE_DEVICES="0,1"))


def fits(ranks, name):
    return [rank.value[0][name] for rank in ranks]


def test_the_ranks_switch_together_and_never_wait_for_the_gpu(ranks):
    first, second = fits(ranks, "gain")
    assert first == second
    assert first[0][-20:] == [32] * 20 and first[1] == 32
    assert [rank.output.count("1.33 times as fast with an L2 fetch size of 32 B") for rank in ranks] == [1, 0]
    assert [rank.value[1] for rank in ranks] == [0, 0]


def test_ranks_with_other_timings_and_epochs_and_no_monitors_use_the_same_sizes(ranks):
    first, second = fits(ranks, "differ")
    assert first == second and len(set(first[0])) > 1


@pytest.mark.parametrize("name", ["short", "next fit", None, 64])
def test_a_fit_without_a_trial_runs_at_the_drivers_size(ranks, name):
    assert [set(sizes) for sizes, _ in fits(ranks, name)] == [{64}, {64}]


def test_validation_runs_at_the_drivers_size(ranks):
    assert fits(ranks, "validation") == [{64}, {64}]


@pytest.mark.parametrize("name", ["raises", "ends"])
def test_a_fit_that_ends_in_a_round_leaves_the_drivers_size(ranks, name):
    assert [(sizes[-1], after) for sizes, after in fits(ranks, name)] == [(32, 64), (32, 64)]


def test_a_block_holds_whole_optimizer_steps(ranks):
    (sizes, _), _ = fits(ranks, "accumulates")
    assert sizes.count(32) == 2 * 7 and sizes[::2] == sizes[1::2]


def test_one_drivers_refusal_ends_the_trial_on_all_ranks(ranks):
    for sizes, after in fits(ranks, "refuses"):
        assert 32 in sizes and set(sizes[60:]) == {64} and after == 64
    warnings = "".join(rank.output for rank in ranks)
    assert warnings.count("l2_fetch_granularity='auto' had no effect (the driver kept 64)") == 1


def test_training_goes_on_when_the_store_fails(ranks):
    for sizes, after in fits(ranks, "no store"):
        assert len(sizes) == 60 and set(sizes[40:]) == {64} and after == 64
    assert "".join(rank.output for rank in ranks).count("had no effect (Connection was closed.). Pass") == 1
