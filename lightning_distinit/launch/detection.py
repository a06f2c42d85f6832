"""Decides which launcher started this process, as a pure function of its environment and ancestors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import copies, exports, nesting, per_node, platforms
from lightning_distinit.launch.hostlist import HostList
from lightning_distinit.launch.launchers import (
    deepspeed,
    flux,
    hydra,
    jsrun,
    mvapich,
    openmpi,
    pals,
    ray,
    slurm,
    submitit,
    torchrun,
    unlaunched,
)
from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import DERIVED_PORT, Launch
from lightning_distinit.launch.variables import Variables


class _Launcher(Protocol):
    """The interface of a module that reads one launcher. The launcher may run under Slurm or a platform."""

    NAME: str

    @property
    def PROGRAMS(self) -> tuple[str, ...]:
        """Prefixes of the names of the launcher's own processes."""

    @property
    def SIGNATURE(self) -> tuple[str, ...]:
        """Variables whose values differ between two launches by this launcher."""

    def is_present(self, variables: Variables) -> bool: ...

    def own_variables(self, variables: Variables) -> tuple[str, ...]:
        """The variables to ignore when they were only inherited from an outer launch."""

    def read(self, variables: Variables, process: Process) -> Launch: ...


# Launchers that set RANK and WORLD_SIZE. torchrun comes last, because it matches any that does.
_LIKE_TORCHRUN: tuple[_Launcher, ...] = (deepspeed, ray, torchrun)
# Launchers that give the rank in variables of their own. jsrun sets Open MPI's as well, so it comes first.
_LIKE_MPI: tuple[_Launcher, ...] = (submitit, jsrun, openmpi, hydra, mvapich, flux, pals)
_INNERMOST_FIRST = _LIKE_TORCHRUN + _LIKE_MPI
_READERS = {launcher.NAME: launcher.read for launcher in _INNERMOST_FIRST} | {slurm.NAME: slurm.read}
_PLATFORMS = {platform.NAME: platform for platform in platforms.PLATFORMS}
_FORCE = "DISTINIT_LAUNCHER"
# These mislead no other library, and the launcher's own libraries need them, so they are never removed.
_KEPT_PREFIXES = ("JSM_", "PALS_", "SUBMITIT_")
_PEER_FIELDS = ("local_rank", "local_world_size", "node_rank", "num_nodes", "most_ranks_per_node")


def detect(environ: Mapping[str, str], process: Process) -> Launch:
    """Read the launch. Raises ``LaunchError`` if the variables are malformed or contradict each other."""
    original = dict(environ)
    exports.retract(original)
    launch = _detect(original, process)
    has_started_ranks = not launch.per_node or "LOCAL_RANK" in environ
    if not launch.is_external and has_started_ranks and exports.owner_of(environ) == process.identity:
        # This process has since become one of Lightning's ranks, and its exports say which.
        current = unlaunched.read(Variables(environ), launch.reason)
        ranks = {name: getattr(current, name) for name in ("rank", "world_size", *_PEER_FIELDS)}
        return replace(launch, **ranks)
    return launch


def is_helper_of_rank(environ: Mapping[str, str], process: Process) -> bool:
    """Whether this is a rank's subprocess, which has inherited that rank's variables but is not a rank."""
    return _descends_from(exports.owner_of(environ), process) and not exports.is_relaunched(environ)


def _descends_from(identity: str, process: Process) -> bool:
    """Whether that process is an ancestor of this one, with no launcher in between."""
    programs = tuple(program for launcher in _INNERMOST_FIRST for program in launcher.PROGRAMS)
    for ancestor in process.ancestors:
        if replace(process, pid=ancestor.pid).identity == identity:
            return True
        if ancestor.name.startswith(programs):
            break
    return False


def _detect(environ: Mapping[str, str], process: Process) -> Launch:
    forced = _forced_launcher(Variables(environ))
    first = environ.get(per_node.VARIABLE, "")
    if forced == unlaunched.AS_LIGHTNING:
        return _read_as_lightning(Variables(environ), _FORCE, f"{_FORCE} says to read it as Lightning does.")
    if not forced and (first == process.identity or _descends_from(first, process)):
        reason = "The launcher started one process on each node, and Lightning starts the ranks."
        return _read_as_lightning(Variables(environ), per_node.VARIABLE, reason)
    of_platform = _platforms_variables(Variables(environ), forced)
    others = _without(of_platform, environ)
    leaked = _leaked_variables(others, process, forced)
    variables = _without(of_platform + leaked, environ)
    variables.text(_FORCE)
    if forced == unlaunched.NAME:
        launch = unlaunched.read(variables, f"{_FORCE} says so.")
    elif forced in _PLATFORMS:
        launch = replace(platforms.read(_PLATFORMS[forced], variables), reason=f"{_FORCE} says so.")
    elif forced:
        launch = replace(_READERS[forced](variables, process), reason=f"{_FORCE} says so.")
    else:
        launch = _with_warning_about(leaked, others, _read_innermost(variables, process))
    ignored = tuple(name for name in of_platform + leaked if not name.startswith(_KEPT_PREFIXES))
    return replace(_completed(launch, variables), ignored=ignored)


def _read_as_lightning(variables: Variables, cause: str, reason: str) -> Launch:
    """Disregard every launcher, and leave all its variables in place."""
    variables.text(cause)
    return _completed(unlaunched.read(variables, reason), variables)


def _completed(launch: Launch, variables: Variables) -> Launch:
    launch = _with_users_address(_with_single_node_facts(launch), variables)
    return replace(launch, variables=tuple(variables.used.items()))


def _without(names: tuple[str, ...], environ: Mapping[str, str]) -> Variables:
    return Variables({name: value for name, value in environ.items() if name not in names})


def _forced_launcher(variables: Variables) -> str:
    name = (variables.peek(_FORCE) or "").lower()
    names = (*_READERS, *_PLATFORMS, unlaunched.AS_LIGHTNING, unlaunched.NAME)
    if name and name not in names:
        raise variables.error(_FORCE, "is not a launcher", f"Use one of {', '.join(names)}, or unset it.")
    return name


def _setter_of_rank(variables: Variables) -> _Launcher | None:
    return next((launcher for launcher in _LIKE_TORCHRUN if launcher.is_present(variables)), None)


def _is_by_hand(variables: Variables) -> bool:
    """Whether ``RANK`` and ``WORLD_SIZE`` are set, with no sign of the launcher that set them."""
    return _setter_of_rank(variables) is torchrun and torchrun.is_bare(variables)


def _platforms_variables(variables: Variables, forced: str) -> tuple[str, ...]:
    """The names of torch's variables that a platform has set to count nodes instead of ranks."""
    is_forced = any(forced == launcher.NAME for launcher in _LIKE_TORCHRUN)
    if is_forced or not (_is_by_hand(variables) and platforms.has_set_rank(variables)):
        return ()
    names = platforms.RANK_VARIABLES
    if forced == unlaunched.NAME:  # The ranks of an independent copy must not look for the first node.
        names += ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
    return tuple(filter(variables.has, names))


def _leaked_variables(variables: Variables, process: Process, forced: str) -> tuple[str, ...]:
    """The variables of launchers that didn't start this process."""
    if any(forced == launcher.NAME for launcher in _LIKE_TORCHRUN):
        return ()
    leaked: list[str] = []
    for launcher in filter(None, (_setter_of_rank(variables), *_LIKE_MPI)):
        if forced == launcher.NAME:
            break
        if launcher.is_present(variables) and (forced or _has_leaked(launcher, variables, process)):
            leaked += launcher.own_variables(variables)
    if forced in _PLATFORMS:
        leaked = [name for name in leaked if name != "NODE_RANK"]
    return tuple(name for name in leaked if variables.has(name))


def _has_leaked(launcher: _Launcher, variables: Variables, process: Process) -> bool:
    is_outside = nesting.is_from_outside_task(variables, process, launcher.SIGNATURE, launcher.PROGRAMS)
    if launcher is not torchrun:
        return is_outside
    if not torchrun.is_bare(variables):
        return is_outside if process.task else nesting.torchrun_is_on_submit_host(variables)
    # RANK and WORLD_SIZE alone mean a launch by hand, unless several tasks inherited the same values.
    outer = _read_outer(variables, process)
    if outer is None or outer.world_size == 1:
        return False
    return variables.peek("WORLD_SIZE") == "1" or (is_outside and outer.launcher == slurm.NAME)


def _read_innermost(variables: Variables, process: Process) -> Launch:
    if setter := _setter_of_rank(variables):
        launch = setter.read(variables, process)
        # What started Ray started its daemons, which say nothing of how many workers there should be.
        return launch if setter is ray else _within(launch, _read_outer(variables, process), variables)
    launch = _read_beyond_torchrun(variables, process)
    if launch.launcher == slurm.NAME and (inside := platforms.find_inside_step(variables, process, launch)):
        return platforms.read(inside, variables)
    if launch.is_external:
        return _on_platform(_with_single_node_facts(launch), platforms.read_around(variables))
    if platform := platforms.find(variables):
        return platforms.read(platform, variables)
    return replace(launch, warnings=copies.warnings(variables, process))


def _read_beyond_torchrun(variables: Variables, process: Process) -> Launch:
    if present := [launcher for launcher in _LIKE_MPI if launcher.is_present(variables)]:
        nearest = min(present, key=lambda launcher: nesting.distance(process, launcher.PROGRAMS))
        return nearest.read(variables, process)
    reason = slurm.why_no_ranks(variables, process)
    if reason is None:
        return slurm.read(variables, process)
    copies.refuse(variables)
    return unlaunched.read(variables, reason)


def _read_outer(variables: Variables, process: Process) -> Launch | None:
    """The launch that torchrun itself runs in, if there is one and it can be read."""
    try:
        outer = _read_beyond_torchrun(variables.untracked(), process)
    except LaunchError:
        return None
    return outer if outer.is_external else platforms.read_around(variables)


def _on_platform(launch: Launch, platform: Launch | None) -> Launch:
    """Add a warning if the launch leaves out some of the platform's nodes."""
    joined = launch.num_nodes or launch.world_size
    if platform is None or joined >= platform.world_size:
        return launch
    warning = (
        f"{platform.launcher} has {platform.world_size} nodes, but {launch.launcher} started ranks on only"
        f" {joined}, so the others idle or train as independent copies. For one job, run the script with"
        " plain python on every node."
    )
    return replace(launch, warnings=(*launch.warnings, warning))


def _within(launch: Launch, outer: Launch | None, variables: Variables) -> Launch:
    """Compare a torchrun launch with the outer one: warn of copies, or fill in what it doesn't say."""
    if outer is None:
        return launch
    # Each task of the outer launch is one torchrun agent, or else one rank.
    is_bare = _is_by_hand(variables)
    joined = launch.world_size if is_bare else launch.num_nodes or launch.world_size
    if joined < outer.world_size:
        if outer.per_node:
            return _on_platform(launch, outer)
        option = "torchrun --nnodes and --rdzv-endpoint"
        if launch.launcher != torchrun.NAME:
            option = f"{launch.launcher} all the nodes"
        warning = (
            f"{outer.launcher} started {outer.world_size} tasks, but this job has only {joined} of them, so"
            " they train as independent copies. For one job, start the script with one launcher only, or"
            f" give {option}."
        )
        return replace(launch, warnings=(warning,))
    if is_bare and (launch.rank, launch.world_size) == (outer.rank, outer.world_size):
        # A wrapper has copied the outer launcher's numbers, and perhaps not all of them.
        gaps = [name for name in _PEER_FIELDS if getattr(launch, name) is None]
        if not variables.has("MASTER_ADDR", "MASTER_PORT"):
            gaps += ["main_address", "main_port", "port_source", "job", "hosts"]
        return replace(launch, **{name: getattr(outer, name) for name in gaps})
    return launch


def _with_warning_about(ignored: tuple[str, ...], variables: Variables, launch: Launch) -> Launch:
    size = variables.peek("WORLD_SIZE")
    if "WORLD_SIZE" not in ignored or not _is_by_hand(variables) or size == str(launch.world_size):
        return launch
    warning = (
        f"RANK and WORLD_SIZE={size} are ignored, because {launch.launcher} then started"
        f" {launch.world_size} ranks. If you meant them, set {_FORCE}=torchrun."
    )
    return replace(launch, warnings=(*launch.warnings, warning))


def _with_single_node_facts(launch: Launch) -> Launch:
    if launch.world_size != 1 and launch.local_world_size != launch.world_size:
        return launch
    return replace(
        launch,
        local_rank=launch.rank if launch.local_rank is None else launch.local_rank,
        local_world_size=launch.world_size,
        most_ranks_per_node=launch.world_size,
        node_rank=launch.node_rank or 0,
        num_nodes=launch.num_nodes or 1,
    )


def _with_users_address(launch: Launch, variables: Variables) -> Launch:
    if address := variables.host("MASTER_ADDR"):
        # Scripts, enroot and Lightning set it to the first host of the list. That is a guess, as ours is.
        is_guess = launch.launcher in (slurm.NAME, jsrun.NAME) and address == _first_host(launch.hosts)
        launch = replace(launch, main_address=address, hosts=launch.hosts if is_guess else "")
    if (port := variables.port("MASTER_PORT")) is not None:
        return replace(launch, main_port=port, port_source="from MASTER_PORT")
    source = launch.port_source or (DERIVED_PORT if launch.is_external else "one that was free a moment ago")
    return replace(launch, port_is_ours=True, port_source=source)


def _first_host(hosts: str) -> str | None:
    try:
        return next(iter(HostList(hosts)), None)
    except ValueError:
        return None
