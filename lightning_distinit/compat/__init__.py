"""Every patch of another library, and every use of another library's private names.

Each function says why no public way does the job. A patch takes an ``ExitStack``, on which it leaves its
undo. Where a private name has gone, the library keeps its stock behaviour.
"""
