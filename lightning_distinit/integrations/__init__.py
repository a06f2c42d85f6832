"""One integration for each framework. It turns the framework's hooks into calls on the session and a run.

``strategy`` and ``environment`` are mixins that import no Lightning, because Lightning comes as several
``packages`` whose classes share nothing. ``script`` serves the front ends that have no Trainer.
"""
