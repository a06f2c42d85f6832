"""The rules, and what a rank reports to them, with no process group."""

import math
import random
from argparse import Namespace
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
)

import lightning_distinit as distinit
from lightning_distinit.consistency import loaders, settings, weights
from lightning_distinit.consistency.findings import RULES, keys_at_stake
from lightning_distinit.options import Options


def findings(topic, *by_rank):
    return list(RULES[topic]([(facts, [rank]) for rank, facts in enumerate(by_rank)]))


def at(step, checkpoint, **more):
    return {"position": f"step {step}", "checkpoint": checkpoint, **more}


@pytest.mark.parametrize(
    ("topic", "by_rank", "expected"),
    [
        ("start", [at(8, "a"), at(0, "")], "step 8 of a for rank 0; step 0 with no checkpoint for rank 1"),
        (
            "start",
            [at(8, "a"), at(8, "copy"), at(4, "b")],
            "step 4 of b for rank 2; step 8 of a for ranks 0-1",
        ),
        ("start", [at(8, "a", weights="1f"), at(8, "a", weights="2e")], "a with the weights 2e for rank 1"),
        ("start", [{"position": "step 1"}, {"position": "step 2"}], "step 1 for rank 0; step 2 for rank 1"),
        ("settings", [{"x": "1"}, {"x": "1"}, {"x": "5"}], "x is 5 for rank 2; 1 for ranks 0-1"),
        ("settings", [dict.fromkeys("abcdef", "3"), dict.fromkeys("abcdef", "4")], "also differ in e, f."),
        ("data", [{"d:length": 9, "d:split": "a"}, {"d:length": 8, "d:split": "b"}], "9 for rank 0; 8 for"),
        ("data", [{"d:split": "a"}, {"d:split": "b"}, {"d:split": "b"}], "on rank 0 than on ranks 1-2"),
        ("data", [{"d:seed": 4}, {"d:seed": 5}], "different seeds: 4 for rank 0; 5 for rank 1"),
        ("data", [{"d:order 7": "a"}, {"d:order 7": "b"}], "has drawn another order on rank 1"),
        ("settings", [{"x": "True"}, {"x": "True"}, {"x": "False"}], "False for rank 2"),
        ("settings", [{"optimizer's x": "True"}, {"optimizer's x": "False"}], "False for rank 1"),
        ("checkpoint", [{"path": "a", "weights": "1"}, {"path": "b", "weights": "2"}], "a for rank 0; b for"),
        ("metrics", [{"e": ("a", "b")}, {"e": ("b", "a")}], "'a', 'b' for rank 0; 'b', 'a' for rank 1"),
        ("metrics", [{"e": ("a", "b")}, {"e": ("a",)}], "after 'a', 'b' for rank 0; nothing for rank 1"),
        ("monitored", [{"Stop:v:1": 1.0}, {"Stop:v:1": 1.001}], "Stop monitors 'v:1', which differs"),
        ("monitored", [{"Stop:v": 1.0}, {"Stop:v": math.nan}], "1 for rank 0; nan for rank 1"),
        ("folders", [{"f": "/runs/10-00"}, {"f": "/runs/10-01"}], "f is /runs/10-00 for rank 0; /runs/10-01"),
        (
            "weights",
            [{"a": (1, 0.1), "b": (1, 0.1)}, {"a": (1.05, 0.1), "b": (2, 0.1)}],
            "apart: b has other",
        ),
        ("weights", [{"a": (math.inf, math.inf)}, {"a": (1.0, 0.1)}], "on rank 1 than on rank 0"),
    ],
)
def test_a_difference_is_named_with_its_ranks(topic, by_rank, expected):
    (finding,) = findings(topic, *by_rank)
    assert expected in finding.text
    assert finding.is_fatal == (topic == "start")
    assert finding.is_urgent == ("nothing" in expected)


@pytest.mark.parametrize(
    ("topic", "by_rank"),
    [
        ("start", [at(8, "/node1/a", weights="1f"), at(8, "/node2/a", weights="1f")]),
        ("start", [at(8, ""), at(10, "")]),  # A second fit, after one with uneven data.
        ("start", [at(0, "weights.ckpt", weights="1f"), at(0, "")]),
        ("start", [at(8, "a"), {}]),
        ("settings", [{"index": "0"}, {"index": "1"}, {"index": "2"}]),
        ("settings", [{"a": "1"}, {"b": "2"}]),
        ("settings", [{"verbose": str(rank == 0)} for rank in range(4)]),
        ("settings", [{"quiet": str(rank % 4 != 0)} for rank in range(8)]),
        ("checkpoint", [{"path": "a", "weights": "1"}, {"path": "copy", "weights": "1"}]),
        ("checkpoint", [{"path": "shards", "weights": "1"}, {"path": "shards", "weights": "2"}]),
        ("folders", [{"f": "/logs/version_0"}, {"f": "/logs/version_1"}]),
        ("monitored", [{"Stop:v": 1.0}, {"Stop:v": 1.000001}]),
        ("monitored", [{"Stop:v": float("nan")}, {"Stop:v": float("nan")}]),
        ("folders", [{"f": "/runs/rank_0"}, {"f": "/runs/rank_1"}]),
        ("folders", [{"f": "/runs/0/files"}, {"f": "/runs/1/files"}]),
        ("folders", [{"f": "/runs/10-00"}, {}]),
        ("weights", [{"a": (1.0, 0.1)}, {"a": (1.05, 0.1)}]),
        ("weights", [{"a": (float("nan"), 0.0)}, {"a": (float("nan"), 0.0)}]),
    ],
)
def test_a_difference_that_does_no_harm_is_not(topic, by_rank):
    assert findings(topic, *by_rank) == []


@pytest.mark.parametrize(
    ("topic", "first", "second"),
    [
        ("settings", {"lr": "0.1"}, {"lr": "0.2"}),
        ("monitored", {"Stop:v": 1.0}, {"Stop:v": 2.0}),
        ("folders", {"f": "/a"}, {"f": "/b"}),
        ("weights", {"a": (1, 0.1)}, {"a": (2, 0.1)}),
    ],
)
def test_a_finding_settles_its_topic(topic, first, second):
    assert keys_at_stake(topic, second) == list(findings(topic, first, second)[0].keys)


def test_a_message_stays_short_in_a_large_job():
    (finding,) = findings("settings", *({"lr": f"{rank}.5"} for rank in range(10_000)))
    assert "and 9996 more" in finding.text
    assert len(finding.text) < 500


@dataclass
class Config:
    width: int


class Opaque:
    def __repr__(self):
        raise AssertionError("The user's code was called.")

    __eq__ = __iter__ = __repr__


def test_only_plain_values_that_ranks_share_are_compared():
    own = {"local_rank": 1, "dataDir": "x", "seed": 3, "out": "a/b", "tag": "2025-01-31", "on": "cuda:1"}
    values = {
        "lr": np.float32(0.1),
        "model": Namespace(sizes=(1, 2), inner=Config(3), activation="relu", bias=None),
        "unknown": [Opaque(), torch.ones(2)],
        "module": Opaque(),
        **own,
    }
    assert settings.of_values(values) == {
        "lr": "0.1",
        "model.sizes": "[1, 2]",
        "model.inner.width": "3",
        "model.activation": "'relu'",
        "model.bias": "None",
    }


@pytest.mark.parametrize(
    ("values", "is_compared"),
    [
        *(({name: 0.1}, True) for name in ("drop_path_rate", "drop_path", "node_dropout")),
        *(({name: 5}, True) for name in ("time_steps", "pad_token_id", "log_every")),
        *(({name: "a"}, True) for name in ("model_name", "loss_name", "model_id")),
        ({"model": {"name": "a"}}, True),
        ({"run": {"width": 3}}, True),
        *(({name: 5}, False) for name in ("random_state", "num_workers", "gpu_id", "task_id", "seed_offset")),
        *(({name: "a"}, False) for name in ("run", "name", "run_name", "expName", "logdir", "data_path")),
        ({"start_time": 1.5}, False),
        ({"wandb": {"name": "a"}}, False),
        ({"paths": {"out": "a"}}, False),
    ],
    ids=str,
)
def test_a_name_says_whether_a_value_may_differ(values, is_compared):
    assert bool(settings.of_values(values, "hparams")) == bool(settings.of_values(values)) == is_compared


def test_one_loaders_split_does_not_hide_the_training_datas():
    def split_of(name, length=8):
        return findings("data", *({f"{name}:length": length, f"{name}:split": one} for one in "ab"))[0]

    training, validation = split_of("the training data"), split_of("the validation data")
    assert set(validation.keys) < set(training.keys)
    assert "trained on" in training.text
    assert "train" not in validation.text
    assert split_of("the loader's data", 80).keys != split_of("the loader's data", 20).keys


def test_a_fingerprint_copies_no_whole_parameter():
    tensor = torch.randn(64, 64, 8, 8)
    permuted = tensor.contiguous(memory_format=torch.channels_last)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        found = weights.fingerprints({"w": permuted})
    assert found == weights.fingerprints({"w": tensor})
    assert 0 < max(one.cpu_memory_usage for one in run.events()) < tensor.nbytes / 100


def test_a_value_that_holds_itself_ends():
    values = {"a": 1, "list": []}
    values["again"] = values
    values["list"].append(values["list"])
    assert set(settings.of_values(values).values()) == {"1"}


def test_a_configs_resolvers_are_not_called():
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create({"lr": 0.5, "drawn": "${unknown:}"})
    assert settings.of_values(config) == {"lr": "0.5", "drawn": "'${unknown:}'"}


def test_an_optimizers_groups_are_named():
    groups = [{"params": [torch.ones(1)]}, {"params": [torch.ones(1)], "lr": torch.tensor(0.5)}]
    found = settings.of_optimizers([torch.optim.Adam(groups, 0.1)])
    assert found["optimizer"] == "Adam"
    assert found["optimizer's lr in group 2 of 2"] == "0.5"
    assert found["optimizer's betas in group 1 of 2"] == "[0.9, 0.999]"


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        raise AssertionError("A sample was loaded.")


class OwnSampler(DistributedSampler):
    def __iter__(self):
        return iter(range(len(self.dataset)))


def facts_of(indices):
    data = Wrapper(ConcatDataset([Subset(range(9), indices)]))
    batches = BatchSampler(DistributedSampler(data, 2, 0, seed=7), 2, False)
    return loaders.of_loader(DataLoader(data, batch_sampler=batches), "d", 2)


def test_a_split_is_found_inside_other_data_sets():
    first, second = facts_of([1, 2, 3]), facts_of([1, 2, 4])
    assert first == facts_of(torch.tensor([1, 2, 3])) == facts_of(range(1, 4))
    assert first.pop("d:split") != second.pop("d:split")
    assert first == second == {"d:length": 3, "d:seed": 7}


@pytest.mark.parametrize(
    "sampler", [None, DistributedSampler(range(9), 2, 0), OwnSampler(range(9), 4, 0)], ids=type
)
def test_data_that_is_not_split_over_all_ranks_is_not_compared(sampler):
    assert loaders.of_loader(DataLoader(range(9), sampler=sampler), "d", 4) == {}
    assert loaders.of_loader(iter([1]), "d", 4) == {}


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(0, 1000))
def test_a_fingerprint_tells_drift_from_rounding(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    tensor, noise = torch.randn(2, *shape, generator=generator)

    def differs(other):
        return bool(findings("weights", *(weights.fingerprints({"w": one}) for one in (tensor, other))))

    assert not differs(tensor * (1 + 1e-6 * noise))
    assert not differs(tensor.transpose(0, -1).contiguous().transpose(0, -1))
    assert differs(tensor + noise)


def test_fingerprints_draw_no_number_and_pass_over_what_they_cannot_read():
    tensors = {
        "sparse": torch.eye(2).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "count": torch.tensor(3),
        "extra": {"a": 1},
        "empty": torch.empty(0),
        "scalar": torch.tensor(2.0, dtype=torch.bfloat16),
    }
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert weights.fingerprints(tensors) == {"empty": (0, 0), "scalar": (2, 0.016)}
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


@pytest.mark.parametrize(("value", "parsed"), [("ERROR", "error"), ("off", False), ("true", True)])
def test_the_option_may_be_text(value, parsed):
    assert Options.parse(consistency_checks=value).consistency_checks == parsed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Options.parse(consistency_checks="warn"), "='warn' is not a choice. Use True, False or"),
        (lambda: distinit.check_consistency({"lr": 1}), "got {'lr': 1}, which is not a model"),
        (lambda: distinit.check_consistency(step=1.5), "step=1.5 is not a step"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
