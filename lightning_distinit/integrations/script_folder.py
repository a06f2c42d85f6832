"""Finds the folder from which Lightning can run this script again, after the script has changed folder."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def folder_left_by_script() -> Path | None:
    """The folder in which the script was started, if its command no longer works from the current one.

    Lightning starts the other ranks by running that command again, which an ``os.chdir`` can break.
    """
    main = sys.modules["__main__"]
    if (spec := getattr(main, "__spec__", None)) is not None:
        return _folder_of_module(spec.name, spec.origin) if spec.has_location else None
    # Python has made this path by putting the folder before the path that was typed.
    script, typed = Path(getattr(main, "__file__", "")), Path(*sys.argv[:1])
    if typed.is_absolute() or not typed.parts or script.parts[-len(typed.parts) :] != typed.parts:
        return None
    if not (script.is_absolute() and script.is_file()) or (typed.exists() and typed.samefile(script)):
        return None
    return Path(*script.parts[: -len(typed.parts)])


def _folder_of_module(name: str, origin: str) -> Path | None:
    """``python -m`` puts its folder at the front of ``sys.path``. A child would put the current one there."""
    package, folder = name.partition(".")[0], Path(origin).parents[name.count(".")]
    library = str(Path(os.__file__).parent)
    start = sys.path.index(library) if library in sys.path else 0
    if str(folder) not in sys.path[:start]:
        return None
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    childs_path = [str(Path(entry).absolute()) for entry in ("", *given, *sys.path[start:])]
    # An editable install may have a finder of its own.
    others = (one for one in sys.meta_path if one is not PathFinder and hasattr(one, "find_spec"))
    is_found = PathFinder.find_spec(package, childs_path) or any(
        one.find_spec(package, None) for one in others
    )
    return None if is_found else folder
