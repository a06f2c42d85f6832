"""Finds the folder from which Lightning can run this script again, after the script has changed folder."""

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
    script, typed = Path(getattr(main, "__file__", "")), Path(sys.argv[0])
    if typed.is_absolute() or not typed.parts or script.parts[-len(typed.parts) :] != typed.parts:
        return None
    if not (script.is_absolute() and script.is_file()) or (typed.exists() and typed.samefile(script)):
        return None
    return Path(*script.parts[: -len(typed.parts)])


def _folder_of_module(name: str, origin: str) -> Path | None:
    """``python -m`` has put its folder on ``sys.path``. A new process would put the current one there."""
    package, folder = name.partition(".")[0], Path(origin).parents[name.count(".")]
    if str(folder) not in sys.path:
        return None
    path = [str(Path.cwd()), *sys.path]
    del path[path.index(str(folder), 1)]
    is_found = PathFinder.find_spec(package, path) or any(
        finder.find_spec(package, None) for finder in sys.meta_path if finder is not PathFinder
    )
    return None if is_found else folder
