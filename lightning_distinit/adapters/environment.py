"""Makes a cluster environment read any launcher."""

import logging
import os
import signal
from dataclasses import replace

from lightning_distinit import runtime, upstream
from lightning_distinit.adapters import trees
from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import Launch, current_launch, exports, publishing
from lightning_distinit.launch.request import Request, check_stock_sizes, check_unlaunched, unused_allocation
from lightning_distinit.rendezvous.address import free_port
from lightning_distinit.rendezvous.arrival import arrive

_log = logging.getLogger("lightning_distinit")


class ReadingLaunch:
    def __init__(self, auto_requeue: bool = True, requeue_signal: signal.Signals | None = None) -> None:
        # SLURMEnvironment's own constructor refuses launches that are fine, such as srun --ntasks=4.
        self.auto_requeue = auto_requeue
        self.requeue_signal = requeue_signal or getattr(signal, "SIGUSR1", None)
        self._launch = publishing.claim_launch()
        self._strategy_follows_launch = False
        # Where Lightning starts the ranks, the Trainer's arguments decide these.
        self._sizes: tuple[int, int] | None = None
        self._port: int | None = None

    def __repr__(self) -> str:
        trees.refuse_other_tree(self, is_plugin=True)
        return super().__repr__()

    @staticmethod
    def detect() -> bool:
        """Whether ``srun`` started this process as one of several tasks."""
        return current_launch().launcher == "slurm"

    @property
    def auto_requeue(self) -> bool:
        # A one-device strategy never consults the environment. This is Lightning's only question before it
        # runs, and so our only chance to stop the ranks from training as independent copies.
        trainer = upstream.trainer_about_to_run()
        if trainer is None:
            return self._auto_requeue
        if not hasattr(trainer.strategy, "cluster_environment"):
            self._refuse_copies(type(trainer.strategy).__name__, is_fit=trainer.state.fn == "fit")
        return self._auto_requeue and "SLURM_JOB_ID" in os.environ

    @auto_requeue.setter
    def auto_requeue(self, value: bool) -> None:
        self._auto_requeue = value

    @property
    def creates_processes_externally(self) -> bool:
        return self._launch.is_external or self._sizes == (1, 1) or "LOCAL_RANK" in os.environ

    @property
    def main_address(self) -> str:
        if self._launch.main_address is None:
            self._meet(Request())
        return self._launch.main_address or ""

    @property
    def main_port(self) -> int:
        if not self._launch.is_external:
            given = os.environ.get("MASTER_PORT") or (self._launch.per_node and self._launch.main_port)
            self._port = self._port or int(given or free_port())
            return self._port
        if self._launch.main_port is None:
            self._meet(Request())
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
        if launch.node_rank is None:  # A fair guess, until the ranks meet.
            return launch.rank // (launch.local_world_size or launch.world_size)
        return launch.node_rank

    def set_global_rank(self, rank: int) -> None:
        """Does nothing: the rank follows from the launch."""

    def set_world_size(self, size: int) -> None:
        strategy = upstream.strategy_being_set_up()
        if strategy is not None:
            self._strategy_follows_launch = getattr(strategy, "_follows_launch", False)
        if self._strategy_follows_launch:
            return
        if strategy is None:
            nodes = self._sizes[1] if self._sizes else 1
            self._sizes = (size // nodes, nodes)
            return
        name = type(strategy).__name__
        if self._launch.is_external and upstream.starts_by_multiprocessing(strategy):
            raise LaunchError(
                f"{self._launch.launcher} has already started the ranks, and each would start more with this"
                f" {name}'s start_method. Use strategy=AffinityDDPStrategy() or strategy='ddp'."
            )
        self._take_sizes(size // strategy.num_nodes, strategy.num_nodes, name)

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Lightning calls this just before it would start any ranks."""
        if self._strategy_follows_launch:
            return
        self._take_sizes(num_devices, num_nodes, "the strategy")
        launch = self._launch
        if not self.creates_processes_externally:
            runtime.prepare_for_children(is_placing=False)
            publishing.publish_for_children(self._current_launch())
        elif launch.is_external and None in (launch.node_rank, launch.local_rank, launch.main_address):
            self._meet(Request(num_devices, num_nodes))
            check_stock_sizes(num_devices, num_nodes, self._launch, "the strategy")
        if self.global_rank() == 0:
            for warning in self._launch.warnings:
                _log.warning("lightning-distinit: %s", warning)
        self._launch = replace(self._launch, warnings=())

    def _take_sizes(self, devices: int, num_nodes: int, strategy: str) -> None:
        if self._launch.is_external:
            check_stock_sizes(devices, num_nodes, self._launch, strategy)
            publishing.publish(self._launch)
        else:
            # One of the ranks that we had Lightning start may go on alone.
            if (devices, num_nodes) != (1, 1) or not exports.has_exports(os.environ):
                check_unlaunched(devices, num_nodes, os.environ, self._launch)
            if self._sizes is None and (
                warning := unused_allocation(devices * num_nodes, num_nodes, os.environ)
            ):
                self._launch = replace(self._launch, warnings=(*self._launch.warnings, warning))
        self._sizes = (devices, num_nodes)

    def _current_launch(self) -> Launch:
        """As a run starts. A subclass, or variables set since the Trainer was built, may name the address."""
        launch, late = self._launch, current_launch()
        if "MASTER_ADDR" in dict(late.variables):
            launch = replace(launch, main_address=late.main_address, hosts="")
        if "MASTER_PORT" in dict(late.variables):
            launch = replace(launch, main_port=late.main_port, port_is_ours=False)
        if type(self).main_address is not ReadingLaunch.main_address:
            launch = replace(launch, main_address=self.main_address, hosts="")
        if type(self).main_port is not ReadingLaunch.main_port:
            launch = replace(launch, main_port=self.main_port, port_is_ours=False)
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

    def _meet(self, request: Request) -> None:
        self._launch = arrive(self._launch, request, runtime.DEFAULT_TIMEOUT).launch
        publishing.publish(self._launch)

    def _refuse_copies(self, strategy: str, *, is_fit: bool) -> None:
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
                f" {strategy}, so each would run as an independent copy. Use strategy=AffinityDDPStrategy(),"
                " or set num_nodes and devices to match the launch. If you want copies, set"
                " DISTINIT_LAUNCHER=none."
            )
