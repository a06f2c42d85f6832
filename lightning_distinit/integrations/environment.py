"""Our cluster environment, as a mixin for those of Lightning. It reads any launcher."""

import os
import signal
from dataclasses import replace
from typing import Any

from lightning_distinit import session, startup
from lightning_distinit.compat import lightning_checks, lightning_setup
from lightning_distinit.errors import LaunchError
from lightning_distinit.integrations import packages
from lightning_distinit.launch import Launch, exports, per_node, publishing
from lightning_distinit.launch.process import own_identity
from lightning_distinit.launch.request import Request, check_stock_sizes, check_unlaunched, unused_allocation
from lightning_distinit.options import did_you_mean, is_none, parse_signal, parse_switch
from lightning_distinit.rendezvous.address import free_port
from lightning_distinit.rendezvous.join import join


class EnvironmentMixin:
    """Answers Lightning's questions from the launch. With a stock strategy, it also checks the sizes."""

    def __init__(
        self,
        auto_requeue: bool = True,
        requeue_signal: signal.Signals | int | str | None = None,
        **unknown: Any,
    ) -> None:
        for name, value in unknown.items():
            hint = did_you_mean(name, ("auto_requeue", "requeue_signal"))
            raise TypeError(f"{name}={value!r} is not an option of {type(self).__name__}.{hint}")
        # SLURMEnvironment's own constructor refuses launches that are fine, such as srun --ntasks=4.
        self.auto_requeue = auto_requeue
        self.requeue_signal: Any = getattr(signal, "SIGUSR1", None)
        if not is_none(requeue_signal):
            self.requeue_signal = parse_signal("requeue_signal", requeue_signal)
        self._detected = publishing.claim_launch(session.current().launch_variables())
        self._is_followed = False  # Whether the strategy is ours, and takes its sizes from the launch.
        # Where Lightning starts the ranks, the Trainer's arguments decide these.
        self._sizes: tuple[int, int] | None = None
        self._are_sizes_checked = False
        self._port: int | None = None
        own, package = session.current(), packages.package_of(type(self))
        explain_missing_gpus(package)
        may_have_copies = self._detected.world_size > 1 or self._detected.warnings
        if may_have_copies and own.is_first(("Fabric's strategy", package.fabric)):
            lightning_checks.check_fabrics_strategy(own.undo, package.fabric, _check_fabric_for_copies)

    def __repr__(self) -> str:
        packages.refuse_other_package(self, is_plugin=True)
        return super().__repr__()

    @property
    def _launch(self) -> Launch:
        """The session's launch, once a rendezvous has completed the one that we detected."""
        own, joined = self._detected, session.current().launch
        is_same = joined and (joined.launcher, joined.variables) == (own.launcher, own.variables)
        return joined if joined and is_same and own.is_external else own

    @staticmethod
    def detect() -> bool:
        """Whether ``srun`` started this process as one of several tasks."""
        return session.current().detect_launch().launcher == "slurm"

    @property
    def auto_requeue(self) -> bool:
        # A one-device strategy never consults the environment. This is Lightning's only question before it
        # runs, and so our only chance to stop the ranks from training as independent copies.
        trainer = lightning_setup.trainer_about_to_run()
        if trainer is None:
            return self._auto_requeue
        self._check_for_copies(trainer.strategy, is_fit=trainer.state.fn == "fit")
        return self._auto_requeue and "SLURM_JOB_ID" in os.environ

    @auto_requeue.setter
    def auto_requeue(self, value: object) -> None:
        self._auto_requeue = not is_none(value) and parse_switch("auto_requeue", value)

    @property
    def creates_processes_externally(self) -> bool:
        return self._launch.is_external or self._sizes == (1, 1) or "LOCAL_RANK" in os.environ

    @property
    def main_address(self) -> str:
        if self._launch.main_address is None:
            self._join(Request())
        return self._launch.main_address or ""

    @property
    def main_port(self) -> int:
        if not self._launch.is_external:
            self._check_sizes()  # Some of Lightning's launchers ask nothing else before they start ranks.
            given = os.environ.get("MASTER_PORT") or (self._launch.per_node and self._launch.main_port)
            self._port = self._port or int(given or free_port())
            return self._port
        if self._launch.main_port is None:
            self._join(Request())
        return self._launch.main_port or 0

    def world_size(self) -> int:
        if self._launch.is_external or self._sizes is None:
            return self._launch.world_size
        return self._sizes[0] * self._sizes[1]

    def global_rank(self) -> int:
        if self._launch.is_external or self._sizes is None:
            return self._launch.rank
        return self.node_rank() * self._sizes[0] + self.local_rank()

    def local_rank(self) -> int:
        if self._launch.is_external:
            return self._launch.local_rank or 0
        # Read each time: start_method="spawn" sets it after this object has arrived in the child.
        return 0 if self._sizes == (1, 1) else int(os.environ.get("LOCAL_RANK") or 0)

    def node_rank(self) -> int:
        launch = self._launch
        if self._sizes == (1, 1) and not launch.is_external:
            return 0
        if launch.node_rank is None:  # A fair guess, until the rendezvous.
            return launch.rank // (launch.local_world_size or launch.world_size)
        return launch.node_rank

    def set_global_rank(self, rank: int) -> None:
        """Does nothing: the rank follows from the launch."""

    def set_world_size(self, size: int) -> None:
        construction = lightning_setup.construction()
        strategy = construction.strategy if construction else None
        if strategy is not None:  # This object may have served another Trainer before.
            self._is_followed = hasattr(strategy, "_follow_launch")
        if self._is_followed:
            return
        if strategy is None:
            nodes = self._sizes[1] if self._sizes else 1
            self._sizes = (size // nodes, nodes)
            return
        name = type(strategy).__name__
        self._apply_per_node_rule(size // strategy.num_nodes, strategy.num_nodes)
        if self._launch.is_external and lightning_setup.start_method_of(strategy) != "popen":
            raise LaunchError(
                f"{self._launch.launcher} has already started the ranks, and each would start more with this"
                f" {name}'s start_method. Use strategy=AffinityDDPStrategy() or strategy='ddp'."
            )
        self._take_sizes(size // strategy.num_nodes, strategy.num_nodes, name)

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Lightning calls this just before it would start any ranks."""
        if self._is_followed:
            return
        self._apply_per_node_rule(num_devices, num_nodes)
        self._take_sizes(num_devices, num_nodes, "the strategy")
        self._check_sizes()
        launch = self._launch
        if not self.creates_processes_externally:
            startup.prepare_for_children(session.current(), is_placing=False)
            publishing.publish_for_children(self._launch_to_start())
        elif launch.needs_rendezvous:
            self._join(Request(num_devices, num_nodes))
            check_stock_sizes(num_devices, num_nodes, self._launch, "the strategy")
        if self.global_rank() == 0:
            for warning in self._detected.warnings:
                session.current().warn_once(warning)

    def teardown(self) -> None:
        """Does nothing. ``LightningEnvironment`` would remove ``WORLD_SIZE``, which a later run needs."""

    def _apply_per_node_rule(self, devices: int, num_nodes: int) -> None:
        """Let Lightning start the ranks if the launcher has started only one process on each node."""
        own = session.current()
        if per_node.lightning_starts_ranks(self._launch, devices, num_nodes, own.launch_variables()):
            own.set_variables({per_node.VARIABLE: own_identity()})
            per_node.leave_ranks_to_lightning(os.environ, own_identity())
            self._detected = publishing.claim_launch(own.launch_variables())

    def _take_sizes(self, devices: int, num_nodes: int, strategy: str) -> None:
        if self._launch.is_external:
            check_stock_sizes(devices, num_nodes, self._launch, strategy)
            publishing.publish(self._launch)
        elif self._sizes is None and (
            warning := unused_allocation(devices * num_nodes, num_nodes, os.environ)
        ):
            self._detected = replace(self._detected, warnings=(*self._detected.warnings, warning))
        self._are_sizes_checked &= self._sizes == (devices, num_nodes)
        self._sizes = (devices, num_nodes)

    def _check_sizes(self) -> None:
        """Where Lightning starts the ranks, this waits for the first run.

        A Trainer for several nodes may be built anywhere, and the script may set the variables afterwards.
        """
        if self._are_sizes_checked or self._sizes is None or self._launch.is_external:
            return
        if not (late := session.current().detect_launch()).is_external:
            self._detected = replace(self._detected, node_rank=late.node_rank, main_address=late.main_address)
        # One of the ranks that we had Lightning start may go on alone.
        if self._sizes != (1, 1) or not exports.has_exports(os.environ):
            check_unlaunched(*self._sizes, os.environ, self._launch)
        self._are_sizes_checked = True

    def _launch_to_start(self) -> Launch:
        """The launch for a run that starts now. A subclass, or variables set since, may name the address."""
        self._check_sizes()
        launch, late = self._detected, session.current().detect_launch()
        if "MASTER_ADDR" in dict(late.variables):
            launch = replace(launch, main_address=late.main_address, hosts=late.hosts)
        if "MASTER_PORT" in dict(late.variables):
            launch = replace(
                launch, main_port=late.main_port, port_source=late.port_source, port_is_ours=False
            )
        if type(self).main_address is not EnvironmentMixin.main_address:
            launch = replace(launch, main_address=self.main_address, hosts="")
        if type(self).main_port is not EnvironmentMixin.main_port:
            launch = replace(launch, main_port=self.main_port, port_source="", port_is_ours=False)
        if launch.is_external:
            return launch
        devices, num_nodes = self._sizes or (1, 1)
        return replace(
            launch,
            rank=self.global_rank(),
            world_size=self.world_size(),
            local_rank=self.local_rank(),
            local_world_size=devices,
            node_rank=self.node_rank(),
            num_nodes=num_nodes,
            main_port=self.main_port,
        )

    def _join(self, request: Request) -> None:
        join(session.current(), self._detected, request, startup.DEFAULT_TIMEOUT)

    def _check_for_copies(self, strategy: object, *, is_fit: bool) -> None:
        """Refuse a strategy that disregards the launch, or warn where there is only a sign of one."""
        if hasattr(strategy, "cluster_environment"):
            return
        launch = self._launch
        # Evaluating on one device, after training on all, is Lightning's own advice.
        has_run_together = exports.has_exports(os.environ)
        if (
            (launch.is_external or launch.per_node)
            and launch.world_size > 1
            and (is_fit or not has_run_together)
        ):
            raise LaunchError(
                f"{launch.launcher} started {launch.world_size} ranks, but Lightning chose the strategy"
                f" {type(strategy).__name__}, so each would run as an independent copy. Use"
                " strategy=AffinityDDPStrategy(), or set num_nodes and devices to match the launch. If you"
                " want copies, set DISTINIT_LAUNCHER=none."
            )
        for warning in self._detected.warnings:
            session.current().warn_once(warning)


def _check_fabric_for_copies(environment: object, strategy: object) -> None:
    if isinstance(environment, EnvironmentMixin):
        environment._check_for_copies(strategy, is_fit=False)


def explain_missing_gpus(package: packages.LightningPackage) -> None:
    """If the launcher has started the ranks, add the likely cause to Lightning's refusal of ``devices``."""
    own = session.current()
    try:
        launch = own.detect_launch()
    except LaunchError:  # The environment raises this, unless the user brings another.
        return
    if launch.is_external and launch.world_size > 1 and own.is_first(("missing GPUs", package.fabric)):
        example = ", as --gpus-per-task does" if launch.launcher == "slurm" else ""
        hint = (
            f"lightning-distinit: {launch.launcher} has started the ranks, and may show each only its own"
            f" GPU{example}. Leave devices out and use strategy=AffinityDDPStrategy(), which gives each rank"
            " one of the GPUs that it sees."
        )
        lightning_checks.add_to_missing_gpus_error(own.undo, package.fabric, hint)


def replace_guess(guess: Any, package: packages.LightningPackage) -> Any:
    """Our environment in place of Lightning's guess, unless that is for a launcher that we can't read."""
    knows_more = isinstance(
        guess, (package.environment("LSFEnvironment"), package.environment("MPIEnvironment"))
    )
    # Lightning requeues only for a SLURMEnvironment. Outside Slurm, ours is of the class that it guessed.
    is_slurm = "SLURM_JOB_ID" in os.environ or isinstance(guess, package.environment("SLURMEnvironment"))
    try:
        ours = (package.ours("SlurmAutoEnv") if is_slurm else _mixed_into(type(guess)))()
    except LaunchError:
        if knows_more:
            return guess
        raise
    return guess if knows_more and not ours._launch.is_external else ours


def _mixed_into(base: type) -> Any:
    """A subclass of ``base`` with our behaviour. Pickle can't import it, so it makes the class again."""

    def reduce(self: object) -> tuple[Any, ...]:
        return _empty_instance, (base,), vars(self)

    return type("AutoEnv", (EnvironmentMixin, base), {"__module__": __name__, "__reduce__": reduce})


def _empty_instance(base: type) -> object:
    return object.__new__(_mixed_into(base))


def launch_from(strategy: Any) -> Launch:
    """The launch according to a cluster environment that the user has chosen."""
    environment = strategy.cluster_environment
    return Launch(
        type(environment).__name__,
        strategy.global_rank,
        strategy.world_size,
        local_rank=strategy.local_rank,
        node_rank=strategy.node_rank,
        main_address=environment.main_address,
        main_port=environment.main_port,
    )
