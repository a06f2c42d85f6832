"""Decides where a rank runs: its CPUs, its memory nodes and its thread count.

``planner`` makes the plan, a pure function of a ``machine`` and the ranks on it. ``discovery`` reads the
machine, and ``binding`` applies the plan to this process.
"""
