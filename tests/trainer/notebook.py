"""Lightning decides when it is imported whether it runs in a notebook, which is too early for the zygote."""

import sys


def pretend_to_be_a_notebook():
    sys.ps1 = "In : "
    for name, module in list(sys.modules.items()):
        if name.startswith(("lightning.", "lightning_fabric.", "pytorch_lightning.")):
            vars(module).update({"_IS_INTERACTIVE": True} if "_IS_INTERACTIVE" in vars(module) else {})
