"""Reads Python stacks, whether they come from a live thread, torch's record or faulthandler's text."""

import linecache
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import PurePath
from typing import TypeAlias

from lightning_distinit.compat import library_frames
from lightning_distinit.errors import shorten
from lightning_distinit.monitor.snapshot import Site

Frame: TypeAlias = tuple[str, int, str]
"""File, line and function. In a stack the innermost comes last."""

_FRAME = re.compile(r'^ *File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_MOST_FRAMES = 200


def site_of(stack: Sequence[Frame]) -> Site:
    users = _users_frames(stack)
    inside = stack[users[-1] + 1 :] if users else stack
    calls = [call for file, _, name in inside if (call := library_frames.hidden_collective(file, name))]
    others = [
        name for file, _, name in inside if name[:1].isalpha() and not library_frames.PLUMBING.search(file)
    ]
    via = "" if calls or not others else others[-1]
    return Site(_describe(stack[users[-1]]) if users else "", calls[0] if calls else "", via)


def collective_of(stack: Sequence[Frame]) -> str:
    """The name of the collective in which this thread is, or nothing."""
    return stack[-1][2] if stack and stack[-1][0].endswith(library_frames.C10D) else ""


def is_loading_data(stack: Sequence[Frame]) -> bool:
    return any(library_frames.DATA_LOADING.search(file) for file, _, _ in stack)


def to_text(stack: Sequence[Frame]) -> str:
    return "".join(f'  File "{file}", line {line}, in {name}\n' for file, line, name in stack[-_MOST_FRAMES:])


def from_text(text: str) -> list[Frame]:
    return [(file, int(line), name) for file, line, name in _FRAME.findall(text)]


def thread_in_dump(dump: str, *, is_main: bool) -> str:
    """One thread of faulthandler's text: that which has crashed, if it is Python's, or else the main one."""
    threads = [part for part in dump.split("\n\n") if part.startswith(("Thread", "Current thread", "Stack"))]
    current = [] if is_main else [part for part in threads if part.startswith("Current")]
    return "".join((current or threads)[-1:])


def outline(stack: Sequence[Frame], most_lines: int = 8) -> list[str]:
    """The user's frames and the innermost one, with each run of the others on one line."""
    shown = {*_users_frames(stack), len(stack) - 1}
    lines: list[str] = []
    for is_shown, numbers in groupby(range(len(stack)), shown.__contains__):
        frames = [stack[number] for number in numbers]
        skipped = f"({len(frames)} frame{'s' * (len(frames) > 1)} of libraries)"
        lines += map(_describe, frames) if is_shown else [skipped]
    return lines if len(lines) <= most_lines else ["...", *lines[-most_lines:]]


def _users_frames(stack: Sequence[Frame]) -> list[int]:
    """Their indices. A project may be installed as a package, and be started by a script of pip's."""
    others = [n for n, (file, _, _) in enumerate(stack) if not library_frames.FRAMEWORKS.search(file)]
    own = [n for n in others if not _INSTALLED.search(stack[n][0]) and "/bin/" not in stack[n][0]]
    return own or others


def _describe(frame: Frame) -> str:
    file, line, function = frame
    source = shorten(linecache.getline(file, line).strip(), 70)
    return f"{PurePath(file).name}:{line} in {function}" + (f": {source}" if source else "")
