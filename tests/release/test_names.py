"""The public names of release 0.1.0 keep their signatures. A later release may add optional parameters.

Each signature is written as an empty function, without annotations, as those may be widened.
"""

import dataclasses
import sys
from datetime import timedelta
from importlib import import_module
from inspect import Parameter, signature

import pytest
import torch

import lightning_distinit
from tests.support.forked import values

HALF_AN_HOUR = timedelta(minutes=30)
OPTIONS = {
    "affinity": "exclusive",
    "l2_fetch_granularity": "auto",
    "configure_logging": True,
    "failure_guard": True,
    "stall_timeout": None,
    "preemption_checkpoint": None,
}


def strategy(
    *args,
    affinity="exclusive",
    l2_fetch_granularity="auto",
    configure_logging=True,
    failure_guard=True,
    stall_timeout=None,
    preemption_checkpoint=None,
    **kwargs,
):
    """The signature of each strategy and of the mixins."""


def init(
    backend=None,
    timeout=HALF_AN_HOUR,
    seed=None,
    launcher=None,
    init_method=None,
    *,
    start_method=None,
    **options,
):
    """The signature of ``init``."""


def dist_info(rank, world_size, local_rank, local_world_size, node_rank, device, backend, launcher):
    """The signature of ``DistInfo``."""


STRATEGIES = ("DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")
FOR_LIGHTNING = {
    **{f"Affinity{name}": strategy for name in STRATEGIES},
    "AffinityMixin": strategy,
    "SlurmAutoEnv": lambda auto_requeue=True, requeue_signal=None: ...,
}
NAMES = {
    "lightning_distinit": {
        **FOR_LIGHTNING,
        "Device": lambda index: ...,
        "DistInfo": dist_info,
        "LaunchError": None,
        "Layout": lambda axes, *, world_size=None, rank=None: ...,
        "SideStream": lambda name, device=None, *, shared=False: ...,
        "all_gather": lambda obj, group=None: ...,
        "barrier": lambda group=None: ...,
        "broadcast": lambda obj, src=0, group=None: ...,
        "configure_logging": lambda: ...,
        "gather": lambda obj, dst=0, group=None: ...,
        "get_rank": lambda group=None: ...,
        "get_world_size": lambda group=None: ...,
        "init": init,
        "is_distributed": lambda: ...,
        "is_main": lambda: ...,
        "main_only": lambda function: ...,
        "set_seed": lambda seed, *, per_rank=False, coordinate=None: ...,
        "shutdown": lambda *, synchronize=False, exit_process=False: ...,
    },
    "lightning_distinit.fabric": FOR_LIGHTNING,
    "lightning_distinit.pytorch_lightning": FOR_LIGHTNING,
    "lightning_distinit.accelerate": {
        "setup": lambda *, cpu=False, timeout=HALF_AN_HOUR, seed=None, launcher=None, **options: ...
    },
}

# In these tables, ``property`` marks a member that is read and not called.
ENVIRONMENT = {
    "detect": lambda: ...,
    **dict.fromkeys(("auto_requeue", "creates_processes_externally", "main_address", "main_port"), property),
    **dict.fromkeys(("world_size", "global_rank", "local_rank", "node_rank"), lambda self: ...),
    "set_global_rank": lambda self, rank: ...,
    "set_world_size": lambda self, size: ...,
    "validate_settings": lambda self, num_devices, num_nodes: ...,
}
FABRIC_HOOKS = {
    **dict.fromkeys(("checkpoint_io", "cluster_environment", "distributed_sampler_kwargs"), property),
    **dict.fromkeys(("set_world_ranks", "setup_environment"), lambda self: ...),
    "process_dataloader": lambda self, dataloader: ...,
}
TRAINER_HOOKS = {
    **FABRIC_HOOKS,
    **dict.fromkeys(("setup_distributed", "teardown"), lambda self: ...),
    **{f"on_{stage}_start": lambda self: ... for stage in ("train", "validation", "test", "predict")},
    **{f"{stage}_step": lambda self, *args, **kwargs: ... for stage in ("validation", "test", "predict")},
    "barrier": lambda self, *args, **kwargs: ...,
    "broadcast": lambda self, obj, src=0: ...,
    "on_exception": lambda self, exception: ...,
    "on_train_batch_start": lambda self, batch, batch_idx: ...,
    "pre_backward": lambda self, closure_loss: ...,
    "reduce_boolean_decision": lambda self, decision, all=True: ...,
    "save_checkpoint": lambda self, checkpoint, filepath, storage_options=None: ...,
}
MEMBERS = {
    "Layout": {
        **dict.fromkeys(("world_size", "rank", "shape", "mesh"), property),
        **dict.fromkeys(
            ("size", "coordinate", "ranks", "orthogonal_ranks", "group", "orthogonal_group"),
            lambda self, name, *more: ...,
        ),
        "pipeline": lambda self, name="pipe": ...,
        "name_of": lambda self, group: ...,
    },
    "SideStream": {
        "stream": property,
        **dict.fromkeys(("__enter__", "synchronize"), lambda self: ...),
        **dict.fromkeys(("__exit__", "record", "join"), lambda self, *values: ...),
        "wait_stream": lambda self, other=None: ...,
    },
}

#: Our module, the package of its strategies' bases, that of its plugin's base, and the mixin's hooks.
FRONT_ENDS = [
    ("lightning_distinit", "lightning.pytorch", "lightning.fabric", TRAINER_HOOKS),
    ("lightning_distinit.fabric", "lightning.fabric", "lightning.fabric", FABRIC_HOOKS),
    ("lightning_distinit.pytorch_lightning", "pytorch_lightning", "lightning_fabric", TRAINER_HOOKS),
]


def check_signature(function, pinned):
    """The pinned parameters keep their names, order, kinds and defaults. New ones are optional."""

    def parameters(function):
        stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}  # Callers never see these names.
        return [
            (stars.get(p.kind, p.name), p.kind, p.default) for p in signature(function).parameters.values()
        ]

    new, old = parameters(function), parameters(pinned)
    assert [parameter for parameter in new if parameter in old] == old, function
    by_position = [parameter for parameter in old if parameter[1] <= Parameter.VAR_POSITIONAL]
    assert new[: len(by_position)] == by_position, function
    required = [name for name, _, default in new if default is Parameter.empty and name not in ("*", "**")]
    assert set(required) <= {name for name, _, _ in old}, function


def check_members(cls, members):
    for name, pinned in members.items():
        if pinned is property:
            assert not callable(getattr(cls, name)), name
        else:
            check_signature(getattr(cls, name), pinned)


@pytest.mark.parametrize(
    "changed",
    [
        lambda a, *, c=2: ...,
        lambda a, renamed=1, *, c=2: ...,
        lambda a, b=0, *, c=2: ...,
        lambda a, *, b=1, c=2: ...,
        lambda a, new=0, b=1, *, c=2: ...,
        lambda a, b=1, *, c=2, new: ...,
    ],
)
def test_the_check_of_signatures_refuses_a_change_that_breaks_callers(changed):
    check_signature(lambda a, b=1, new=0, *, other=0, c=2: ..., lambda a, b=1, *, c=2: ...)
    with pytest.raises(AssertionError):
        check_signature(changed, lambda a, b=1, *, c=2: ...)


@pytest.mark.parametrize(("module", "name"), [(module, name) for module in NAMES for name in NAMES[module]])
def test_a_name_keeps_its_signature(module, name):
    assert name in import_module(module).__all__
    if pinned := NAMES[module][name]:
        check_signature(getattr(import_module(module), name), pinned)


@pytest.mark.parametrize("name", MEMBERS)
def test_a_class_keeps_its_members(name):
    check_members(getattr(lightning_distinit, name), MEMBERS[name])


@pytest.mark.parametrize(("module", "package", "fabric", "hooks"), FRONT_ENDS, ids=[f[0] for f in FRONT_ENDS])
def test_the_classes_for_lightning_keep_their_bases_and_members(module, package, fabric, hooks):
    ours, stock = import_module(module), import_module(f"{package}.strategies")
    for name in STRATEGIES:
        assert {ours.AffinityMixin, getattr(stock, name)} <= set(getattr(ours, f"Affinity{name}").__mro__)

    class UsersStrategy(ours.AffinityMixin, stock.DDPStrategy):
        pass

    check_signature(UsersStrategy, strategy)
    check_members(UsersStrategy, hooks)
    assert issubclass(ours.SlurmAutoEnv, import_module(f"{fabric}.plugins.environments").SLURMEnvironment)
    check_members(ours.SlurmAutoEnv, ENVIRONMENT)


def test_the_records_keep_their_fields():
    given = {"rank": 3, "world_size": 8, "local_rank": 1, "local_world_size": 2, "node_rank": 1}
    given |= {"device": torch.device("cpu"), "backend": "gloo", "launcher": "slurm"}
    info = lightning_distinit.DistInfo(**given)
    assert dataclasses.asdict(info).items() >= given.items()
    assert (info.is_main, dataclasses.replace(info, rank=0).is_main) == (False, True)

    fields = {field.name for field in dataclasses.fields(lightning_distinit.Device)}
    assert fields >= {"index", "name", "uuid", "pci_id", "numa_node", "cpus"}

    place = lightning_distinit.Layout({"pipe": 4}, world_size=4, rank=1).pipeline()
    assert (place.stage, place.before, place.previous, place.next, place.after) == (1, [0], 0, 2, [2, 3])


def test_a_launch_error_is_a_value_error():
    assert issubclass(lightning_distinit.LaunchError, ValueError)


def call_with_options(module, name):
    return getattr(import_module(module), name)(**OPTIONS).world_size


@pytest.mark.parametrize(
    ("module", "name"), [("lightning_distinit", "init"), ("lightning_distinit.accelerate", "setup")]
)
def test_the_functions_take_the_strategys_options(module, name):
    assert values(call_with_options, [{"CUDA_VISIBLE_DEVICES": ""}], module, name) == [1]


def registered_classes(module, package):
    ours, stock = import_module(module), sys.modules[f"{package}.strategies"]
    registry = getattr(stock, "STRATEGY_REGISTRY" if "fabric" in package else "StrategyRegistry")
    found = {}
    for name in [name for name in registry if name.startswith("affinity")]:
        kind = type(registry.get(name))
        assert kind is getattr(ours, kind.__name__)
        found[name] = kind.__name__, registry[name]["init_params"]
    return found


@pytest.mark.parametrize(("module", "package"), [front_end[:2] for front_end in FRONT_ENDS])
def test_the_registries_keep_our_names(module, package):
    pinned = {
        "affinity_ddp": ("AffinityDDPStrategy", {}),
        "affinity_ddp_find_unused_parameters_true": ("AffinityDDPStrategy", {"find_unused_parameters": True}),
        "affinity_fsdp": ("AffinityFSDPStrategy", {}),
    }
    if "fabric" not in package:
        pinned["affinity_model_parallel"] = ("AffinityModelParallelStrategy", {})
    (found,) = values(registered_classes, [{}], module, package)
    assert {name: found.get(name) for name in pinned} == pinned
