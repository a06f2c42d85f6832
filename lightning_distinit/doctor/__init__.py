"""``distinit doctor``, which checks whether a job would train on this allocation.

On each rank, ``dry_run`` starts up as a job does and runs the ``probes``. A ``watchdog`` thread enforces the
timeout and shares the rank's record through a ``result_store``. One rank then runs the ``checks`` on all
records and prints the report. ``spawn`` starts the ranks when no launcher has.
"""
