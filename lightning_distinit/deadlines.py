"""The time limits, in seconds, after which we end a rank or give up on something that it is doing.

A stop has none: after SIGTERM, a rank that is still working has all the time that the scheduler gives it.
"""

# After an exception has left a run.

#: For the other ranks to raise too, while they are still working. If all do, hooks may use collectives.
RAISE_TOGETHER = 30.0
#: For a rank that has raised alone, and keeps another rank waiting, to let the exception end the process.
HANDLE_ALONE = 4.0
#: For a collective to complete, before its rank counts as waiting for others.
COLLECTIVE = 2.0
#: For the coordinator to name the rank whose end has broken a collective.
CAUSE = 2.0
#: The same, when a rank is exiting: its status is known only at the very end of its exit.
CAUSE_OF_EXIT = 7.0

# After the job has failed.

#: For a rank with no work left to confirm that it has heard. Otherwise it holds the GIL, and is killed.
RESPOND = 1.5
#: For the loggers of a rank that has not raised itself.
FLUSH = 30.0
#: For a rank to finish a checkpoint, the handling of its own exception, and its exit handlers.
EXIT_WORK = 300.0
#: For threads that are not daemons, once the main thread of a failed or stopped rank has ended.
THREADS = 30.0
#: For the destructors of native libraries, which run after Python has ended.
NATIVE_EXIT = 10.0

# While ranks wait for each other.

#: Until we print where the ranks are. We do so again whenever the time has doubled.
STALL_REPORT = 60.0
#: For a rank to say where it is. Otherwise it holds the GIL, and its monitor answers.
ANSWER_IN_PERSON = 1.0
#: For that answer to reach the coordinator.
ANSWER = 3.0
#: For a rank to make progress in a run, before it counts as idle.
IDLE = 10.0
#: For ranks to wait for others, before a stop prints where they are.
STUCK_AT_STOP = 5.0

# After a signal.

#: Until we say which rank the others are waiting for.
STOP_NOTICE = 30.0
#: For all ranks to lie idle in different collectives, before a stop counts as one that can't be reached.
DEADLOCK = 30.0
#: For the main thread to notice Ctrl-C.
CTRL_C = 3.0

# While saving.

#: For the other ranks to hand rank 0 their generators and positions. It then saves without them.
RANK_STATES = 30.0

# The network.

#: Until we name a host that doesn't answer the kernel's keep-alive probes.
SILENCE = 40.0
#: For the other ranks to make progress after that, unless ``stall_timeout`` is set.
OUTAGE = 180.0

# At exit.

#: For ``destroy_process_group``, after a script that has ended well, and after one that has not.
DESTROY_AFTER_SUCCESS = 5.0
DESTROY_AFTER_ERROR = 2.0
