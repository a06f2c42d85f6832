"""The failure guard: processes that watch the ranks, and end or stop the job together.

A thread can't run while C code holds the GIL, nor in a stopped or killed process. So each rank has a
``rank_monitor`` process, which it talks to through its ``client``. All monitors are connected to one
``coordinator`` process beside rank 0. There, ``messages`` update the job's ``state``, and ``policies`` decide
what to do. The two kinds of process use the standard library alone.
"""
