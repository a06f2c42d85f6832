"""Runs a function as a whole script, so that a test can keep the script's code beside it.

``python(function, *args)`` is a command for ``run``, for the ``start`` fixture or for any launcher. The new
process imports the function's module and calls the function. The arguments travel as a pickle, so they may
be other functions and ``functools.partial`` objects, but not lambdas.

A script that must not load torch or Lightning needs a module that doesn't import them at the top.
"""

import base64
import pickle
import sys
from importlib import import_module
from pathlib import Path


def python(function, *args):
    name = f"{function.__module__}:{function.__qualname__}"
    return [sys.executable, __file__, name, base64.b64encode(pickle.dumps(args)).decode()]


def _call(name, arguments):
    module, _, function = name.partition(":")
    return getattr(import_module(module), function)(*pickle.loads(base64.b64decode(arguments)))


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])  # Not every launcher passes on PYTHONPATH.
    # What the function returns lives until the interpreter exits, as a script's global variables do.
    result = _call(*sys.argv[1:])
