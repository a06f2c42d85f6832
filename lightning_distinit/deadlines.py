"""Every time limit, in seconds, after which we end a process or give up on something that it is doing."""

# After an exception has left a run.

#: For the other ranks to raise too. If all do, their ``on_exception`` hooks may use collectives.
RAISE_TOGETHER = 2.0
#: For a rank that has raised alone, and keeps another rank waiting, to let the exception end the process.
HANDLE_ALONE = 4.0
#: For the coordinator to name the rank whose end has broken a collective.
CAUSE = 2.0
#: The same, when a rank is exiting: its status is known only at the very end of its exit.
CAUSE_OF_EXIT = 7.0

# After the job has failed.

#: For a rank's thread to confirm that it has heard. Otherwise the rank holds the GIL, and is killed.
RESPOND = 1.5
#: For the loggers of a rank that has not failed itself.
FLUSH = 2.5
#: For a rank to finish a checkpoint that it is writing, or the exit work after its own exception.
EXIT_WORK = 5.0
#: For threads that are not daemons, once the main thread of a failed or stopped rank has ended.
THREADS = 5.0

# After a signal.

#: For the ranks to reach the agreed step, if nothing will be saved there.
STOP = 5.0
#: The same, if a checkpoint will be saved.
STOP_AND_SAVE = 60.0
#: Two steps' time is added to those two, up to this much.
SLOW_STEPS = 60.0
#: For the checkpoint at the agreed step.
SAVE = 600.0
#: For the main thread to notice Ctrl-C.
CTRL_C = 3.0

# The network.

#: For a host to answer the kernel's keep-alive probes.
SILENCE = 40

# At exit.

#: For ``destroy_process_group``, after a script that has ended well, and after one that has not.
DESTROY_AFTER_SUCCESS = 5.0
DESTROY_AFTER_ERROR = 2.0
