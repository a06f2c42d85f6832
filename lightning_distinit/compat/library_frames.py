"""What other libraries' files and functions mean when they appear in a stack. It imports none of them."""

import re

SAVE = "save_checkpoint"
LOG_DIR = "log_dir"
SYNC_DIST = "sync_dist"
METRIC = "Metric.compute"
GRADIENTS = "gradients"
START = "start of a run"

#: Calls that hide a collective, by the end of the file's path and the function's name.
_HIDDEN_COLLECTIVES = {
    ("/trainer/trainer.py", "save_checkpoint"): SAVE,
    ("fabric/fabric.py", "save"): SAVE,
    ("/accelerate/accelerator.py", "save_state"): SAVE,
    ("/trainer/trainer.py", "log_dir"): LOG_DIR,
    ("/logger_connector/result.py", "update"): SYNC_DIST,
    ("/logger_connector/result.py", "compute"): SYNC_DIST,
    ("/torchmetrics/metric.py", "sync"): METRIC,
    ("/torch/autograd/__init__.py", "backward"): GRADIENTS,
    ("/lightning_distinit/startup.py", "start_rank"): START,
}
#: Every function of this file that takes long is waiting for other ranks.
C10D = "/torch/distributed/distributed_c10d.py"
DATA_LOADING = re.compile(r"/torch/utils/data/|/loops/fetchers\.py|/torchdata/|/accelerate/data_loader\.py")
_OURS_OR_PYTHONS = r"/lightning_distinit/|/python3[.\d]*t?/(?!(site|dist)-packages/)|^<frozen"
#: Code that only passes a call on, and so says nothing about why it was made.
PLUMBING = re.compile(
    r"/torch/|/strategies/|/plugins/|/utilities/|/trainer/call\.py|/core/(module|optimizer)\.py"
    rf"|/lightning_utilities/|{_OURS_OR_PYTHONS}"
)
FRAMEWORKS = re.compile(
    r"/(site|dist)-packages/(\w*lightning\w*|torch\w*|accelerate|transformers|deepspeed)/"
    rf"|{_OURS_OR_PYTHONS}"
)


def hidden_collective(file: str, function: str) -> str:
    """The call that this frame stands for, if it hides a collective."""
    for (ending, name), call in _HIDDEN_COLLECTIVES.items():
        if function == name and file.endswith(ending):
            return call
    return ""
