"""Probes measure this rank and return fields of its ``Record``. Judging them is left to the checks."""
