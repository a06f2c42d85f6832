"""Runs in each Python that a test starts, and keeps the garbage collector away from the large libraries.

Their objects are no garbage, but each collection visits them all, and an exit collects several times. That
takes a third of the time of a short job. Objects that the job makes after its imports are collected as usual.
"""

import gc
import sys
from importlib.machinery import PathFinder

LIBRARIES = ("torch", "lightning", "pytorch_lightning", "accelerate")


class FreezingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in LIBRARIES or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_freeze(module):
            execute(module)
            gc.freeze()

        spec.loader.exec_module = execute_and_freeze
        return spec


gc.set_threshold(1_000_000)
sys.meta_path.insert(0, FreezingFinder)
