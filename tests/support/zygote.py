"""Starts whole scripts as real interpreters, with real exits, but imports Lightning only once.

As a script, it is the server: it forks for each request on standard input, and reports each exit.
"""

import json
import os
import runpy
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path


def _serve():
    """Returns only in a forked child, with its request."""
    while True:
        if select.select([0], [], [], 0.01)[0]:
            if not (line := sys.stdin.buffer.raw.readline()):
                os._exit(0)
            if (pid := os.fork()) == 0:
                return json.loads(line)
            print(json.dumps({"started": pid}), flush=True)
        with suppress(ChildProcessError):
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid:
                print(json.dumps({"ended": pid, "status": os.waitstatus_to_exitcode(status)}), flush=True)


def without_python(command):
    return command[1:] if command[0] == sys.executable else command


class _Child:
    """The part of ``subprocess.Popen`` that ``run_together`` uses."""

    def __init__(self, pid, statuses):
        self.pid, self._statuses = pid, statuses

    def wait(self, timeout=30):
        deadline = time.monotonic() + timeout
        while self.pid not in self._statuses:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.01)
        return self._statuses[self.pid]

    def kill(self):
        if self.pid not in self._statuses:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class Zygote:
    def __init__(self, environment, preload="tests.support.preload"):
        self._environment = environment
        self._server = subprocess.Popen(
            [sys.executable, __file__, preload],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid, self._started, self.statuses = self._server.pid, [], {}
        threading.Thread(target=self._read, daemon=True).start()

    def start(self, command, env, log, cwd):
        """Run ``[python] SCRIPT ...`` or ``[python] -m MODULE ...`` in a process group of its own."""
        count = len(self._started)
        environment = self._environment | {name: str(value) for name, value in env.items()}
        argv = list(map(str, without_python(command)))
        request = {"argv": argv, "env": environment, "log": str(log), "cwd": str(cwd)}
        print(json.dumps(request), file=self._server.stdin, flush=True)
        while len(self._started) == count:
            assert self._server.poll() is None
            time.sleep(0.005)
        return self._started[-1]

    def popen(self, command, env, log, cwd):
        return _Child(self.start(command, env, log, cwd), self.statuses)

    def close(self):
        self._server.stdin.close()
        self._server.wait(10)

    def _read(self):
        for event in map(json.loads, self._server.stdout):
            if "started" in event:
                self._started.append(event["started"])
            else:
                self.statuses[event["ended"]] = event["status"]


if __name__ == "__main__":
    del sys.path[0]
    import_module(sys.argv[1])
    request = _serve()
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (1, 2):
        os.dup2(os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv = request["argv"]
    if sys.argv[0] == "-m":
        sys.path.insert(0, request["cwd"])
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        __file__ = sys.argv[0]
        sys.path.insert(0, str(Path(__file__).resolve().parent))
        exec(compile(Path(__file__).read_text(), __file__, "exec"))
