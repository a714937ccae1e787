"""Object code on disk, so that a later process need not compile it again.

An entry is a file named after its key, which holds a checksum and then the code. Whatever goes
wrong with the folder or an entry, the code is compiled instead.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from pathlib import Path

from eagertrace.ops.private import permissions

MOST_BYTES = 128 << 20
# The first byte of a key picks a subfolder. Each has an equal part of the room, so that a write
# looks at a few dozen files and not at all of them.
_SUBFOLDERS = 256
_BLOCK = 4096  # A file takes up a multiple of this.
_CHECKSUM_BYTES = 32
# The folder may hold other things. Only files with such names are ever deleted.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(code|[0-9a-f]{16}\.draft)")
# Something that is not a plain file must not be followed or waited for.
_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


def folder() -> Path | None:
    """The one that EAGERTRACE_CACHE names, or the user's own. None if the cache is off."""
    named = os.environ.get("EAGERTRACE_CACHE")
    with contextlib.suppress(RuntimeError):  # The user has no home.
        if named is None:
            return permissions.user_cache_folder() / "eagertrace"
        if named:
            return Path(named).expanduser()
    return None


def why_unusable(path: Path) -> str | None:
    """Code from it would run in this process, so nobody else may be able to put any there."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None  # The first write makes it.
    except OSError as error:
        return str(error.strerror).lower()
    if not stat.S_ISDIR(status.st_mode):
        return "it is not a folder"
    return None if permissions.is_private(path, status) else "other users can write to it"


class DiskCache:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def open(cls) -> DiskCache | None:
        path = folder()
        return None if path is None or why_unusable(path) else cls(path)

    def read(self, key: bytes) -> bytes | None:
        entry = self._entry(key)
        try:
            with open(entry, "rb", opener=_open_plain) as file:
                # The open file is what is checked, since its path could be made to lead elsewhere.
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or not permissions.is_private(entry, status):
                    return None
                checksum, code = file.read(_CHECKSUM_BYTES), file.read(MOST_BYTES // _SUBFOLDERS)
        except OSError:
            return None
        if checksum != _checksum(key, code):
            return None
        with contextlib.suppress(OSError):
            os.utime(entry)  # What was used longest ago goes first.
        return code

    def write(self, key: bytes, code: bytes) -> None:
        """It is not flushed to the disk: what a power cut leaves fails its checksum."""
        entry = self._entry(key)
        draft = entry.with_suffix(f".{os.urandom(8).hex()}.draft")
        try:
            if not entry.parent.is_dir():
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                entry.parent.mkdir(0o700, exist_ok=True)
            with open(draft, "xb", opener=_open_plain) as file:
                file.write(_checksum(key, code) + code)
            draft.replace(entry)
        except OSError:
            _delete(draft)
        _trim(entry.parent, MOST_BYTES // _SUBFOLDERS)

    def sizes(self) -> list[int]:
        """The room that each file takes up."""
        return [size for each in self._subfolders() for _, size, _ in _files(each)]

    def clear(self) -> None:
        for subfolder in self._subfolders():
            for *_, path in _files(subfolder):
                Path(path).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # Something else is in it.
                subfolder.rmdir()

    def _entry(self, key: bytes) -> Path:
        return self.path / key[:1].hex() / f"{key.hex()}.code"

    def _subfolders(self) -> list[Path]:
        return [path for path in self.path.glob("[0-9a-f][0-9a-f]") if _files(path)]


def _checksum(key: bytes, code: bytes) -> bytes:
    """It covers the key, so that one entry cannot pass for another."""
    return hashlib.sha256(key + code).digest()


def _open_plain(path: str, flags: int) -> int:
    return os.open(path, flags | _OPEN_FLAGS, 0o600)


def _files(subfolder: Path) -> list[tuple[int, int, str]]:
    """The time, size and path of each entry, and of each draft that a killed process has left."""
    found = []
    with contextlib.suppress(OSError), os.scandir(subfolder) as listing:
        for file in listing:
            if _OWN_NAME.fullmatch(file.name):
                with contextlib.suppress(OSError):  # Another process has just deleted it.
                    status = file.stat(follow_symlinks=False)
                    size = (status.st_size // _BLOCK + 1) * _BLOCK
                    found.append((status.st_mtime_ns, size, file.path))
    return found


def _trim(subfolder: Path, room: int) -> None:
    for _, size, path in sorted(_files(subfolder), reverse=True):
        room -= size
        if room < 0:
            _delete(path)


def _delete(path: Path | str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
