"""Where does a rank run? Its CPUs, its memory nodes and its thread count.

Decisions, which are pure: ``machine`` (the record), ``machine_file``, ``affinity`` (the user's choice),
``planner`` (the rules) with ``shares``, ``ledger`` and ``packing`` beneath it, ``advice`` and ``drawing``.
Effects: ``discovery``, ``quota``, ``cpus``, ``openmp``, ``memory``, ``loader`` and ``gloo``.
``process`` joins them.
"""

from lightning_distinit.placement.affinity import Affinity, check_affinity
from lightning_distinit.placement.cpus import allowed_cpus
from lightning_distinit.placement.gloo import calm_gloo
from lightning_distinit.placement.loader import prepare_loader, worker_cpus
from lightning_distinit.placement.planner import RankResources
from lightning_distinit.placement.process import Placed, place, release

__all__ = [
    "Affinity",
    "Placed",
    "RankResources",
    "allowed_cpus",
    "calm_gloo",
    "check_affinity",
    "place",
    "prepare_loader",
    "release",
    "worker_cpus",
]
