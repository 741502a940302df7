"""What a folder holds after a kill at each file operation of a call."""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

_EVENTS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate"}
_watchers = []
sys.addaudithook(lambda event, args: _watchers[-1](event, args) if _watchers and event in _EVENTS else None)


def _listing(folder):
    return {(path, path.lstat().st_size, path.lstat().st_ino) for path in folder.rglob("*")}


@contextmanager
def states_of(folder):
    """Gives a list of copies of the folder, one for each distinct state in which some file operation finds it."""
    folder, copies, seen = Path(folder).absolute(), [], []

    def copy(event, args):
        watcher = _watchers.pop()
        if folder.exists() and (listing := _listing(folder)) not in seen[-1:]:
            seen.append(listing)
            copies.append(shutil.copytree(folder, Path("kills", str(len(copies)), folder.name), symlinks=True))
        _watchers.append(watcher)

    _watchers.append(copy)
    try:
        yield copies
    finally:
        _watchers.clear()
