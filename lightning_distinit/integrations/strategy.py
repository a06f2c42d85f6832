"""Our strategies, as mixins for any of Lightning's. The hooks stand in the order in which it calls them."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
import torch.distributed as dist

from lightning_distinit import logs, session, startup
from lightning_distinit.compat import c10d, lightning_checkpoints, lightning_setup
from lightning_distinit.consistency.checker import Checker
from lightning_distinit.integrations import (
    group,
    packages,
    script,
    script_checks,
    sharded_checkpoints,
    sharding,
)
from lightning_distinit.integrations.environment import (
    EnvironmentMixin,
    explain_missing_gpus,
    launch_from,
    replace_guess,
)
from lightning_distinit.integrations.launcher import InPlaceLauncher, relaying_sigterm
from lightning_distinit.integrations.script_folder import folder_left_by_script
from lightning_distinit.launch import Launch, publishing
from lightning_distinit.launch.request import Request, check_request, own_gpus
from lightning_distinit.monitor import step_timer
from lightning_distinit.options import (
    ConsistencyChecks,
    Duration,
    Options,
    did_you_mean,
    is_none,
    parse_duration,
)
from lightning_distinit.placement.affinity import Affinity
from lightning_distinit.placement.loader import bind_workers, oversubscription

if TYPE_CHECKING:

    class _Strategy(Any):  # type: ignore[misc]
        """Stands for a strategy of any of Lightning's packages, whose types contradict each other."""

else:
    _Strategy = object

_T = TypeVar("_T")


class StrategyMixin(_Strategy):
    """What a Trainer's strategy and Fabric's have in common: the start, loaders and checkpoint files."""

    num_nodes: int
    parallel_devices: Any

    def __init__(
        self,
        *args: Any,
        affinity: Affinity = "exclusive",
        l2_fetch_granularity: int | Literal["auto"] | None = "auto",
        configure_logging: bool = True,
        failure_guard: bool = True,
        stall_timeout: Duration | None = None,
        preemption_checkpoint: str | Path | None = None,
        exact_resume: bool = True,
        report_file: str | Path | None = None,
        consistency_checks: ConsistencyChecks = True,
        timeout: Duration | None = "auto",
        **kwargs: Any,
    ) -> None:
        """Takes all arguments of Lightning's own strategy, and these.

        Args:
            affinity: ``"exclusive"`` gives each rank cores of its own next to its GPU, ``"node"`` all CPUs
                next to its GPU, and a list names the CPUs of each local rank. ``None`` leaves CPUs and
                threads alone.
            l2_fetch_granularity: Bytes that the GPU fetches on an L2 miss: 32, 64, 128, ``None`` for the
                driver's choice, or ``"auto"``, which keeps that unless another is clearly faster.
            configure_logging: Whether to show information from rank 0 only, and mark other ranks' messages.
            failure_guard: Whether one rank's failure ends the whole job in seconds, and SIGTERM stops all
                ranks at the same step.
            stall_timeout: End the job when a run has made no progress for this long: a ``timedelta``,
                seconds, or ``"H:MM:SS"``.
            preemption_checkpoint: Where to save on SIGTERM, or ahead of Slurm's time limit, before exiting.
            exact_resume: Whether a Trainer's checkpoints hold each rank's generators, place in the data and
                running metrics, so that a resumed fit goes on as if it had never stopped.
            report_file: Where to write the job's outcome as JSON: its placement, its step time, and any
                failure, stall or slow rank.
            consistency_checks: Whether to warn when ranks disagree in their settings, data, metrics or
                weights, and to stop when they start from different steps. ``"error"`` stops in every case.
            timeout: Lightning's own argument, in any form that ``stall_timeout`` takes. ``"auto"`` leaves
                Lightning's default.
        """
        _check_names(type(self), kwargs)
        self._options = Options.parse(
            affinity=affinity,
            l2_fetch_granularity=l2_fetch_granularity,
            configure_logging=configure_logging,
            failure_guard=failure_guard,
            stall_timeout=stall_timeout,
            preemption_checkpoint=preemption_checkpoint,
            exact_resume=exact_resume,
            report_file=report_file,
            consistency_checks=consistency_checks,
        )
        if isinstance(self, FabricAffinityMixin):
            self._options.check_without_trainer()
        self._request = Request()
        self._candidates: list[Any] = []  # The devices that this rank may take.
        self._users_threads: int | None = None
        if timeout != "auto":
            kwargs["timeout"] = None if is_none(timeout) else timeout
        super().__init__(*args, **kwargs)
        if not isinstance(given := lightning_setup.timeout_of(self), timedelta | None):
            lightning_setup.set_timeout(self, parse_duration("timeout", given))
        explain_missing_gpus(packages.package_of(type(self)))

    def __repr__(self) -> str:
        packages.refuse_other_package(self, is_plugin=False)
        return str(super().__repr__())

    # While the Trainer or Fabric is built: take devices and num_nodes from the launch, or check them.

    @property
    def cluster_environment(self) -> Any:
        return self._environment

    @cluster_environment.setter
    def cluster_environment(self, environment: Any) -> None:
        construction = lightning_setup.construction()
        if environment is not None and construction and not construction.has_environment:
            environment = replace_guess(environment, packages.package_of(type(self)))
        self._environment = environment

    def set_world_ranks(self) -> None:
        if not self._candidates:
            self._users_threads = session.current().threads.users_size()  # `fabric run` launches nothing.
            self._candidates = list(self.parallel_devices or ())
            if self._candidates and self._our_environment:
                self._follow_launch(self._our_environment)
        if stock := getattr(super(), "set_world_ranks", None) or getattr(super(), "_set_world_ranks", None):
            stock()
        if self._options.configure_logging:
            logs.configure_for(self.global_rank)

    def _follow_launch(self, environment: EnvironmentMixin) -> None:
        environment._is_followed = True
        environment._apply_per_node_rule(len(self._candidates), self.num_nodes)
        launch, count = environment._launch, len(self._candidates)
        kind = self._candidates[0].type if self._has_torch_devices else None
        construction = lightning_setup.construction()
        is_unset = construction is None or str(construction.devices).strip() in ("auto", "-1")
        num_nodes = self.num_nodes if self.num_nodes > 1 else None
        if launch.is_external:
            # The one device that each rank takes anyway counts as left out.
            is_default = count == self.accelerator.auto_device_count() and (count == 1 or is_unset)
            self._request = Request(None if is_default else count, num_nodes)
            check_request(self._request, launch)
            publishing.publish(launch)
            lightning_setup.set_start_method(self, "popen")  # The ranks exist already.
            if kind == "cuda":
                indices = own_gpus([device.index for device in self._candidates], launch)
                self._candidates = [torch.device("cuda", index) for index in indices]
            self._spread_devices(launch)
            return
        if launch.per_node:
            self.num_nodes = num_nodes or launch.num_nodes or 1
        if kind == "cpu" and is_unset and dist.is_initialized():
            # A later Trainer, in ranks that Lightning has started for an earlier one.
            self._candidates *= max(1, dist.get_world_size() // self.num_nodes)
            self.parallel_devices = list(self._candidates)
        environment._take_sizes(len(self._candidates), self.num_nodes, type(self).__name__)

    def _spread_devices(self, launch: Launch, own: torch.device | None = None) -> None:
        """Lightning wants a device for each local rank, though it only uses this rank's."""
        local_size = launch.local_world_size or max(self._request.devices or 1, self.local_rank + 1)
        devices = [self._candidates[rank % len(self._candidates)] for rank in range(local_size)]
        if own is not None:
            devices[self.local_rank] = own
        self.parallel_devices = devices
        self.num_nodes = launch.num_nodes or self._request.num_nodes or -(-launch.world_size // local_size)

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self.launcher is None:
            lightning_setup.set_launcher(self, InPlaceLauncher())
        is_notebook = lightning_setup.is_interactive(packages.package_of(type(self)).fabric)
        if is_notebook and lightning_setup.start_method_of(self) == "popen":
            # There is no script to run again, so do as Lightning does when it is given no strategy.
            if self.world_size == 1 or self.cluster_environment.creates_processes_externally:
                lightning_setup.set_launcher(self, InPlaceLauncher())
            else:
                lightning_setup.set_start_method(self, "fork")
                super()._configure_launcher()
        lightning_setup.wrap_launch(self.launcher, self._launch)

    # When a run starts: Lightning may start the other ranks, and then each joins the job.

    def _launch(
        self, launch: Callable[..., _T], function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> _T:
        own, environment, launcher = session.current(), self._our_environment, self.launcher
        if environment:
            environment._check_sizes()
        self._users_threads = own.threads.users_size()
        only_waits = lightning_setup.start_method_of(self) != "popen"
        with ExitStack() as stack:
            if only_waits or (self.world_size == 1 and not (environment and environment._launch.is_external)):
                stack.enter_context(publishing.temporarily())
            if only_waits or not self.cluster_environment.creates_processes_externally:
                startup.prepare_for_children(own, is_placing=self._options.affinity is not None)
                if environment:
                    publishing.publish_for_children(environment._launch_to_start())
                if folder := folder_left_by_script():
                    stack.enter_context(lightning_setup.starting_children_in(launcher, folder))
            if not only_waits:
                stack.enter_context(own.teardown.watching(lambda: getattr(launcher, "procs", ())))
            elif self._options.failure_guard:
                stack.enter_context(relaying_sigterm())
            return launch(partial(self._run_in_rank, function), *args, **kwargs)

    def _run_in_rank(self, function: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        """Surrounds what was launched, in each rank."""
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if monitor := session.current().monitor:  # A spawned rank's exception passes no excepthook.
                monitor.wait_for_cause(error)
            raise

    def setup_environment(self) -> None:
        self.set_world_ranks()  # A spawned child has only now learnt its rank.
        own, environment = session.current(), self._our_environment
        is_parent = lightning_setup.start_method_of(self) == "popen"
        children = list(getattr(self.launcher, "procs", ())) if is_parent else []
        config = startup.StartConfig(
            launch=environment._launch_to_start() if environment else launch_from(self),
            options=self._options,
            request=self._request,
            devices=self._candidates if environment and self._has_torch_devices else [self.root_device],
            backend=self._backend,
            timeout=lightning_setup.timeout_of(self) or startup.DEFAULT_TIMEOUT,
            users_threads=self._users_threads,
            children=[child.pid for child in children],
            problem_with=partial(sharding.problem_of, self),
        )
        launch, device = startup.start_rank(own, config)
        own.consistency_checks = self._options.consistency_checks
        if own.monitor and children:
            own.child_ranks += children
            lightning_setup.stop_watching_children(self.launcher)
        self._begin_run()
        if environment and launch.is_external:
            self._spread_devices(launch, device if self._has_torch_devices else None)
        has_hook = hasattr(super(), "setup_distributed")  # Sharded strategies and Fabric's have none.
        with nullcontext() if has_hook else group.making_group(self, self._backend):
            super().setup_environment()
        own.binding.watch_load()  # A device mesh has groups of its own.

    def _begin_run(self) -> None:
        script.begin_fabric_run(self._options, self.cluster_environment)

    def setup_distributed(self) -> None:
        with group.making_group(self, self._backend):
            super().setup_distributed()

    # Data.

    @property
    def distributed_sampler_kwargs(self) -> Any:
        """Nodes may have different numbers of ranks. A strategy's own split of the data stays."""
        stock = super().distributed_sampler_kwargs
        by_nodes = {
            "num_replicas": self.num_nodes * len(self.parallel_devices or ()),
            "rank": self.global_rank,
        }
        is_by_nodes = stock == by_nodes and not hasattr(type(self), "device_mesh")
        return {**by_nodes, "num_replicas": self.world_size} if is_by_nodes else stock

    def process_dataloader(self, dataloader: Any) -> Any:
        cpus = session.current().binding.worker_cpus()
        bind_workers(dataloader, cpus)
        if self.is_global_zero and (warning := oversubscription(dataloader, cpus)):
            session.current().warn_once(warning, key="too many workers")
        return super().process_dataloader(dataloader)

    # Collectives.

    def all_gather(self, *args: Any, **kwargs: Any) -> Any:
        with self._waiting():
            return super().all_gather(*args, **kwargs)

    def _waiting(self) -> AbstractContextManager[None]:
        """Surrounds a collective, which would otherwise hide a slow rank in the others' computing time."""
        monitor = None if torch.compiler.is_compiling() else session.current().monitor
        return monitor.timer.during(step_timer.WAITING) if monitor else nullcontext()

    # Checkpoint files are written atomically. A writer of the user's own is left as it is.

    @property
    def checkpoint_io(self) -> Any:
        lightning_setup.fill_empty_wrapper(self, self._atomic_writer)
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, writer: Any) -> None:
        super(StrategyMixin, type(self)).checkpoint_io.fset(self, writer)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            usual = None
            with suppress(NotImplementedError):  # Fabric's sharded strategies have no writer.
                usual = self.checkpoint_io
                if type(usual) is packages.package_of(type(self)).plugin("TorchCheckpointIO"):
                    stack.callback(setattr, self, "checkpoint_io", usual)
                    self.checkpoint_io = self._atomic_writer()
            if monitor := session.current().monitor:
                stack.enter_context(monitor.saving())
            sharded_checkpoints.save(self, super().save_checkpoint, *args, **kwargs)
            if monitor and (written := lightning_checkpoints.pending_writes(usual)):
                monitor.saving_until(written)

    def _atomic_writer(self) -> object:
        return packages.package_of(type(self)).ours("_AtomicCheckpointIO")()

    @property
    def _our_environment(self) -> EnvironmentMixin | None:
        return self._environment if isinstance(self._environment, EnvironmentMixin) else None

    @property
    def _has_torch_devices(self) -> bool:
        """An accelerator of the user's own may name its devices otherwise. We then leave them as they are."""
        return all(isinstance(device, torch.device) for device in self._candidates)

    @property
    def _backend(self) -> str:
        chosen: str | None = getattr(self, "process_group_backend", None)
        device = self._candidates[0] if self._has_torch_devices else self.root_device
        return chosen or dist.Backend.default_device_backend_map.get(device.type, "gloo")


def _check_names(kind: type, given: dict[str, Any]) -> None:
    """Refuse a misspelt option. Lightning would pass it on to torch, which refuses it only in ``fit``."""
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    known = {
        name for one in filter(inspect.isfunction, constructors) for name in inspect.signature(one).parameters
    }
    for name in given.keys() - known:
        if name in ("auto_requeue", "requeue_signal"):
            raise TypeError(
                f"{name}={given[name]!r} is not an option of a strategy. Pass it to SlurmAutoEnv."
            )
        if hint := did_you_mean(name, [*vars(Options()), "timeout"]):
            raise TypeError(f"{name}={given[name]!r} is not an option.{hint}")


class FabricAffinityMixin(StrategyMixin):
    """Gives a Fabric strategy the behaviour and the arguments of Fabric's ``AffinityDDPStrategy``."""

    _checker: Checker | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        packages.check_bases(cls, StrategyMixin, is_for_fabric=True)

    def all_reduce(self, *args: Any, **kwargs: Any) -> Any:
        with self._waiting():
            return super().all_reduce(*args, **kwargs)

    def _set_world_ranks(self) -> None:
        self.set_world_ranks()

    def setup_environment(self) -> None:
        super().setup_environment()
        self._checker = script_checks.new_checker(self._options.consistency_checks)

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Fabric counts no steps, so the ranks are compared where they have run equally many collectives."""
        super().save_checkpoint(path, state, *args, **kwargs)
        if self._checker and not any(run.has_stopped for run in session.current().runs):
            self._checker.post(f"save {c10d.collective_count()}", script_checks.topics_of(state.values()))

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        super().barrier(*args, **kwargs)
        if self._checker and not any(run.has_stopped for run in session.current().runs):
            self._checker.report()
