"""Every place where the tests of whole jobs read or change the package's private state.

Each function imports what it needs, so that importing this module loads no torch.
"""

import importlib
import os
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil

_real = {}


def has_agreed_to_stop():
    """Whether this rank knows the point at which all ranks will stop, and has yet to reach it."""
    from lightning_distinit import session

    agreement = session.current().runs[0].agreement
    return agreement.is_pending and agreement.decision is not None


def has_monitor():
    from lightning_distinit import session

    return session.current().monitor is not None


def pretend_to_lack_glibc():
    from lightning_distinit.compat import exit_status

    _replace(exit_status, "is_supported", lambda: False)


def start_monitors_from(folder):
    """Make the monitors import the package from this folder, as they would from site-packages."""
    from lightning_distinit.monitor import startup

    del os.environ["PYTHONPATH"]
    _replace(startup, "__file__", str(folder / "lightning_distinit/monitor/startup.py"))


@contextmanager
def around_start_of_monitors(before, after):
    from lightning_distinit import startup

    def start(*arguments):
        before()
        try:
            return original(*arguments)
        finally:
            after()

    original = _replace(startup, "start_monitors", start)
    yield
    _replace(startup, "start_monitors", original)


def is_monitor(process):
    with suppress(psutil.NoSuchProcess):
        return "-S" in process.cmdline()
    return False


def monitors_among(processes):
    """The coordinator, and then the rank monitors."""
    return sorted(filter(is_monitor, processes), key=lambda process: not listening_ports(process))


def listening_ports(process):
    return [c.laddr.port for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN]


def set_seconds_to_destroy_the_group(seconds):
    """Shorten the time that a successful rank waits for ``destroy_process_group``."""
    set_deadline("DESTROY_AFTER_SUCCESS", seconds)


def set_deadline(name, seconds):
    """Only in this process: the monitors and the coordinator keep theirs."""
    from lightning_distinit import deadlines

    _replace(deadlines, name, seconds)


def drop_the_record_of_collectives():
    """As in a torch that keeps none."""
    from lightning_distinit.compat import flight_recorder

    _replace(flight_recorder, "_dumps", lambda *_, **__: [])


def counts_as_waiting():
    from lightning_distinit import session

    return session.current().monitor._is_waiting


def collectives_so_far():
    from lightning_distinit.compat import c10d

    return c10d.collective_count()


def default_group_timeout(device):
    from lightning_distinit.compat import c10d

    return c10d.default_group_timeout(device)


def replace_load_measurement(measure):
    """``measure(seconds)`` gives the fields of a ``Load``. With None, the real load is measured again."""
    from lightning_distinit.placement import load, watcher

    real = _real.setdefault("measure", watcher.LoadWatcher._measure)
    _replace(
        watcher.LoadWatcher, "_measure", (lambda _, s, scans: load.Load(**measure(s))) if measure else real
    )


def pretend_to_be_alone():
    """Other tests run beside this one, and would make its ranks leave their cores. Forks inherit this."""
    replace_load_measurement(lambda seconds: time.sleep(seconds) or {})


def shorten_pauses_of_the_load_watcher():
    from lightning_distinit.placement import watcher

    for name in ("_SHORTEST_PAUSE", "_LONGEST_PAUSE", "_SHORTEST_STAY", "_LONGEST_STAY"):
        _replace(watcher, name, 0.1)
    _replace(watcher, "_SHARE_FOR_SCANS", 1)


def hold_the_load_watcher():
    """Its clock stands still, so that a wide rank stays wide, until the returned function is called."""
    from lightning_distinit.placement import watcher

    now = time.monotonic()
    _replace(watcher, "time", SimpleNamespace(**vars(time) | {"monotonic": lambda: now}))
    return lambda: _replace(watcher, "time", time)


def note_thread_count_as_at_import():
    """Make the package behave as if it had been imported only now, with torch's present thread count."""
    from lightning_distinit import threads

    importlib.reload(threads)


def print_detected_launcher():
    from lightning_distinit.launch.publishing import claim_launch

    print(claim_launch().launcher)


def print_rank_0s_host_from_hydra():
    from lightning_distinit.rendezvous import pmi

    print(pmi.ask(int(os.environ["PMI_RANK"]), 60, is_hydra=True)[0][0])


def identify_gpu(index):
    """The GPU's description, which starts with its UUID, and its PCI id according to CUDA."""
    from lightning_distinit.gpu import identity

    return identity.identify(index)


def pci_id_by_nvml(uuid):
    from lightning_distinit.gpu import nvml

    return nvml.pci_id(uuid)


def explain_hidden_gpus(error):
    from lightning_distinit.gpu import nccl

    nccl.explain_hidden_gpus(error)


def _replace(owner, name, value):
    old = getattr(owner, name)  # This fails if the name has gone, where setattr alone would do nothing.
    setattr(owner, name, value)
    return old
