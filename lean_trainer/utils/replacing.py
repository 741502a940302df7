"""Replacing several files of a folder at once, so that a kill at any moment leaves all the old ones or all the new.

The folder itself stays, as it may be a working directory or a mount point, and so do its other files.

One switch
    Each file first becomes a link through `current`, which points at a copy of the old files. Pointing `current` at the
    new files is then one rename. Last, each link gives way to the file that it leads to, which `tidy` also does for a
    replacement that was killed. On a file system without links, the files move one by one.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SWITCH = ".lean_trainer-switch"
Superseded = Callable[[str], bool]  # whether an old file of this name belongs to what the new files replace


@contextmanager
def replacing(folder: Path, is_superseded: Superseded) -> Iterator[Path]:
    """Gives an empty folder, whose files take their places in `folder` unless an error is raised."""
    folder = folder.resolve()
    tidy(folder)
    new = (folder if folder.exists() else folder.parent) / f".{folder.name}.partial-new"
    new.mkdir(parents=True)
    try:
        yield new
        move_in(new, folder, is_superseded)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def tidy(folder: Path) -> None:
    """Finish or undo a replacement that was cut off, and delete what that has left."""
    _settle(folder)
    for place in filter(Path.is_dir, (folder, folder.parent)):
        with suppress(PermissionError):  # a parent need not be readable
            for leftover in [each for each in place.iterdir() if each.name.startswith(f".{folder.name}.partial-")]:
                shutil.rmtree(leftover)


def move_in(new: Path, folder: Path, is_superseded: Superseded) -> None:
    """`new` must be on the same file system as `folder`, and is gone afterwards."""
    if not folder.exists():
        new.rename(folder)
        return
    _settle(folder)
    arriving = _files_in(new)
    places = {folder, *((folder / name).parent for name in arriving)}
    present = [file.relative_to(folder) for place in places if place.is_dir() for file in place.iterdir()]
    leaving = [name for name in present if is_superseded(name.name) and (folder / name).is_file()]
    switch = folder / _SWITCH
    try:
        switch.mkdir()
        new.rename(switch / "new")
        try:
            _link_through(switch, sorted({*arriving, *leaving}))
        except OSError:
            _move_one_by_one(switch, arriving, leaving)
        else:
            _link(switch / "current", "new", switch)
    finally:
        _settle(folder)


def _files_in(folder: Path) -> list[Path]:
    return [file.relative_to(folder) for file in folder.rglob("*") if not file.is_dir()]


def _link(place: Path, target: str, switch: Path) -> None:
    (switch / "link").symlink_to(target)
    (switch / "link").replace(place)


def _link_through(switch: Path, names: list[Path]) -> None:
    folder = switch.parent
    (switch / "current").symlink_to("old")
    for name in names:
        if (folder / name).exists():
            (switch / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            os.link((folder / name).resolve(), switch / "old" / name)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _link(folder / name, os.path.relpath(switch / "current" / name, (folder / name).parent), switch)


def _move_one_by_one(switch: Path, arriving: list[Path], leaving: list[Path]) -> None:
    """A model does not load without its config, so that is the first file to leave and the last to arrive."""
    folder = switch.parent
    _resolve_links(switch)
    for name in sorted(leaving, key=lambda name: not name.name.endswith("config.json")):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(arriving, key=lambda name: name.name.endswith("config.json")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (switch / "new" / name).replace(folder / name)


def _resolve_links(switch: Path) -> None:
    for name in {*_files_in(switch / "old"), *_files_in(switch / "new")}:
        place = switch.parent / name
        if not place.is_symlink() or _SWITCH not in place.readlink().parts:
            continue
        if place.exists():
            (switch / "current" / name).replace(place)
        else:
            place.unlink()


def _settle(folder: Path) -> None:
    if (switch := folder / _SWITCH).exists():
        _resolve_links(switch)
        shutil.rmtree(switch)
