"""Options arrive from YAML files and command lines, and so often as text."""

import inspect
import re
import signal
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from lightning_distinit import (
    AffinityDDPStrategy,
    AffinityFSDPStrategy,
    AffinityMixin,
    AffinityModelParallelStrategy,
    SlurmAutoEnv,
    fabric,
    init,
)
from tests.support.forked import values
from tests.support.model import Witness

STRATEGIES = (
    AffinityDDPStrategy,
    AffinityFSDPStrategy,
    AffinityModelParallelStrategy,
    fabric.AffinityDDPStrategy,
)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (timedelta(minutes=10), 600),
        (600, 600),
        (0.5, 0.5),
        ("600", 600),
        ("1e3", 1000),
        ("0:10:00", 600),
        (" 01:02:03\n", 3723),
        ("36:00:00", 129_600),
        ("1-12:00:00", 129_600),
        (str(timedelta(days=2, seconds=1.5)), 172_801.5),
        (yaml.safe_load("1:00:00"), 3600),
        (yaml.load("1:00:00", yaml.BaseLoader), 3600),
    ],
)
def test_a_length_of_time(value, seconds):
    for kind in STRATEGIES:
        strategy = kind(timeout=value, stall_timeout=value)
        assert (strategy._timeout, strategy._options.stall_timeout) == (timedelta(seconds=seconds),) * 2


def test_lightnings_timeout_is_otherwise_its_own():
    class InMinutes(DDPStrategy):
        def __init__(self, timeout=7):
            super().__init__(timeout=timedelta(minutes=timeout))

    class Mixed(AffinityMixin, InMinutes):
        pass

    assert AffinityDDPStrategy()._timeout == DDPStrategy()._timeout
    assert AffinityDDPStrategy(timeout=None)._timeout is AffinityDDPStrategy(timeout="None")._timeout is None
    assert [Mixed()._timeout, Mixed(timeout=2)._timeout] == [timedelta(minutes=7), timedelta(minutes=2)]


@pytest.mark.parametrize(
    ("value", "is_on"),
    [(value, True) for value in (True, "True", "yes", "ON", 1, "1")]
    + [(value, False) for value in (False, "False", "false", "no", "off", 0, "0")],
)
def test_a_switch(value, is_on):
    options = AffinityDDPStrategy(failure_guard=value, configure_logging=value)._options
    assert options.failure_guard is options.configure_logging is SlurmAutoEnv(value).auto_requeue is is_on


@pytest.mark.parametrize(
    "value", [signal.SIGUSR2, "SIGUSR2", "USR2", "usr2", int(signal.SIGUSR2), f"{signal.SIGUSR2:d}"]
)
def test_a_signal(value):
    assert SlurmAutoEnv(requeue_signal=value).requeue_signal is signal.SIGUSR2


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("preemption_checkpoint", "~/run/last.ckpt", "/home/ada/run/last.ckpt"),
        ("preemption_checkpoint", Path("~/last.ckpt"), Path("/home/ada/last.ckpt")),
        ("preemption_checkpoint", "s3://bucket/~/last.ckpt", "s3://bucket/~/last.ckpt"),
        ("preemption_checkpoint", "None", None),
        ("stall_timeout", "null", None),
        ("affinity", "None", None),
        ("l2_fetch_granularity", "128", 128),
    ],
)
def test_other_text(monkeypatch, name, value, expected):
    monkeypatch.setenv("HOME", "/home/ada")
    assert getattr(AffinityDDPStrategy(**{name: value})._options, name) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("stall_timeout", value) for value in (0, -5, True, "10:00", "0:99:00", "10m", "nan", "inf", 1e99)],
        ("timeout", "ten minutes"),
        ("l2_fetch_granularity", 96),
        ("affinity", "all"),
        ("configure_logging", "maybe"),
        ("failure_guard", 2),
        ("preemption_checkpoint", "/"),
        ("preemption_checkpoint", "~"),
        ("preemption_checkpoint", "False"),
        ("exact_resume", "exactly"),
        ("auto_requeue", "Flase"),
        *[("requeue_signal", value) for value in ("USR3", "USR1@90", "KILL", 0, 999, True)],
    ],
)
def test_a_bad_value_is_named(name, value):
    kind = SlurmAutoEnv if "requeue" in name else AffinityDDPStrategy
    with pytest.raises(ValueError, match=re.escape(f"{name}={value!r} is not")):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("function", "name", "nearest"),
    [
        (AffinityDDPStrategy, "stall_timout", "stall_timeout"),
        (AffinityDDPStrategy, "preemption_ckpt", "preemption_checkpoint"),
        (AffinityFSDPStrategy, "Affinity", "affinity"),
        (AffinityModelParallelStrategy, "time_out", "timeout"),
        (fabric.AffinityDDPStrategy, "failure-guard", "failure_guard"),
        (SlurmAutoEnv, "autorequeue", "auto_requeue"),
        (init, "timout", "timeout"),
    ],
)
def test_a_misspelt_option_is_refused_with_the_nearest_name(function, name, nearest):
    with pytest.raises(TypeError, match=rf"{name}=1 is not an option.* Did you mean {nearest}\?"):
        function(**{name: 1})


def test_a_strategy_sends_the_plugins_options_to_the_plugin():
    with pytest.raises(TypeError, match=r"auto_requeue=False is not an option .* Pass it to SlurmAutoEnv"):
        AffinityDDPStrategy(auto_requeue=False)


def test_the_plugin_refuses_any_other_name():
    with pytest.raises(TypeError, match="affinity=None is not an option of SlurmAutoEnv"):
        SlurmAutoEnv(affinity=None)


@pytest.mark.parametrize("wrapper", [DistributedDataParallel, FullyShardedDataParallel])
def test_every_argument_of_torchs_is_passed_on(wrapper):
    arguments = dict.fromkeys(inspect.signature(wrapper).parameters)
    assert AffinityDDPStrategy(**arguments)._ddp_kwargs == arguments


CONFIG = """
trainer:
  accelerator: cpu
  strategy:
    class_path: lightning_distinit.AffinityDDPStrategy
    init_args:
      timeout: {timeout}
      stall_timeout: {stall_timeout}
      preemption_checkpoint: ~/last.ckpt
      failure_guard: yes
  plugins:
    - class_path: lightning_distinit.SlurmAutoEnv
      init_args:
        auto_requeue: False
        requeue_signal: {signal}
"""


def read_with_lightning_cli(config, arguments):
    """The values, first from the user's file and then from the file that LightningCLI would save."""
    from lightning.pytorch.cli import LightningCLI

    found = []
    for extra in (arguments, []):
        Path("config.yaml").write_text(config)
        sys.argv = ["train.py", "--config=config.yaml", *extra]
        cli = LightningCLI(Witness, run=False)
        config, strategy = cli.parser.dump(cli.config, skip_none=False), cli.trainer.strategy
        options, plugin = strategy._options, strategy.cluster_environment
        times = [time.total_seconds() for time in (strategy._timeout, options.stall_timeout)]
        found.append((*times, options.preemption_checkpoint, plugin.auto_requeue, plugin.requeue_signal))
    return found


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ({"timeout": "1:00:00", "stall_timeout": "0:10:00", "signal": "USR2"}, []),
        pytest.param(
            {"timeout": 3600, "stall_timeout": "'0:10:00'", "signal": int(signal.SIGUSR2)},
            [],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"timeout": "null", "stall_timeout": "null", "signal": "SIGUSR2"},
            ["--trainer.strategy.timeout=1:00:00", "--trainer.strategy.stall_timeout=600"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_lightning_cli(written, arguments):
    (found,) = values(read_with_lightning_cli, [{"HOME": "/home/ada"}], CONFIG.format(**written), arguments)
    assert found == [(3600, 600, "/home/ada/last.ckpt", False, signal.SIGUSR2)] * 2
