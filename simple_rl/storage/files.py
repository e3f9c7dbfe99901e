"""Writes that a kill cannot leave half done."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from simple_rl.core.errors import Error, UsageError
from simple_rl.core.machine import WINDOWS

PARTIAL = ".partial"
# By folder: a check that this process may still write there, which raises Error if not.
guards: dict[Path, Callable[[], None]] = {}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write, as on a full disk, into a message that names the file."""
    for folder, check in guards.copy().items():
        if path.is_relative_to(folder):
            check()
    try:
        yield
    except OSError as error:
        raise Error(
            f"cannot write {path}: {error.strerror}. "
            "What was saved is whole; once that is put right, run the same command again"
        ) from error


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if WINDOWS and path.is_dir():  # It cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There, that leaves the bytes in the drive's own cache.
            import fcntl

            with suppress(OSError):  # A network drive has no such call.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    """After a kill or a power cut, `path` holds either its old content or the new."""
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            sync(partial)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)


def write_if_changed(path: Path, content: bytes) -> None:
    if size_of(path) != len(content) or path.read_bytes() != content:
        write_atomically(path, content)


def append(path: Path, content: bytes) -> None:
    """A kill may leave a torn tail, which the file's reader must expect."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(content)


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def cut(path: Path, size: int) -> None:
    """Drops whatever follows the first `size` bytes."""
    if size_of(path) > size:
        with writing(path):
            os.truncate(path, size)


def check_output(path: Path, suffixes: Sequence[str]) -> str:
    """The format that the file's name asks for."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(f"{path} must be a file whose name ends in {' or '.join(suffixes)}")
    return path.suffix.lower().removeprefix(".")
