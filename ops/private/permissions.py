"""Who may write to a file, by the rules of each system, and where a user's caches belong."""

import ctypes
import functools
import os
import re
import stat
import sys
from pathlib import Path


def user_cache_folder() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches"
    named = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return named if named.is_absolute() else Path.home() / ".cache"


def is_private(path: Path, status: os.stat_result) -> bool:
    """Whether only this user and the administrators can write to it."""
    if sys.platform == "win32":
        return writers(_security_descriptor(path)) <= _trusted_writers()
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == os.geteuid() and not is_shared


# Windows has access lists, which it prints in its Security Descriptor Definition Language.

_OWNER_AND_ACCESS = 1 | 4
_READING_RIGHTS = re.compile("(FR|FX|GR|GX|RC|CC|SW|WP|LO)*")
_READING_MASK = 0xA01200A9  # The same rights as bits, and the one to wait on a file.


def writers(descriptor: str) -> set[str]:
    """The owner, and each account that is granted more than to read."""
    owner, has_list, entries = descriptor.partition("D:")
    if not has_list or "NO_ACCESS_CONTROL" in entries:
        return {"everyone"}
    found = {owner.removeprefix("O:")}
    for entry in re.findall(r"\((.*?)\)", entries):
        kind, _, rights, _, _, account = [*entry.split(";"), *[""] * 5][:6]
        if kind.endswith("A") and not _only_reads(rights):
            found.add(account)
    return found


def _only_reads(rights: str) -> bool:
    if rights.startswith("0x"):
        return not int(rights, 16) & ~_READING_MASK
    return bool(_READING_RIGHTS.fullmatch(rights))


@functools.cache
def _trusted_writers() -> set[str]:
    """The system, administrators and a file's owner, and who can write to the user's home.

    Those last can already run any code as this user.
    """
    at_home = writers(_security_descriptor(Path.home())) - {"everyone", "WD", "AU", "BU"}
    return {"SY", "BA", "CO", "OW", *at_home}


def _security_descriptor(path: Path) -> str:
    """Empty if it cannot be read."""
    security, kernel = ctypes.CDLL("advapi32"), ctypes.CDLL("kernel32")
    size, text = ctypes.c_uint32(), ctypes.c_wchar_p()
    security.GetFileSecurityW(str(path), _OWNER_AND_ACCESS, None, 0, ctypes.byref(size))
    found = ctypes.create_string_buffer(size.value)
    to_text = security.ConvertSecurityDescriptorToStringSecurityDescriptorW
    if not security.GetFileSecurityW(str(path), _OWNER_AND_ACCESS, found, size, ctypes.byref(size)):
        return ""
    if not to_text(found, 1, _OWNER_AND_ACCESS, ctypes.byref(text), None):
        return ""
    descriptor = text.value or ""
    kernel.LocalFree(text)
    return descriptor
