"""All that differs between Linux, macOS and Windows: forks, C functions, signals and pages."""

import contextlib
import ctypes
import errno
import functools
import itertools
import mmap
import os
import platform
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

IS_WINDOWS = sys.platform == "win32"
_T = TypeVar("_T")

# Forks


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is such a thing as a fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    """A lock that a forked child finds open, since the thread that held it is not there."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def cached_property(function: Callable[[Any], _T]) -> functools.cached_property[_T]:  # noqa: TID251
    """That of Python 3.11 has a lock, which a forked child could wait for forever."""
    found = functools.cached_property(function)  # noqa: TID251
    vars(found)["lock"] = new_lock()
    return found


def _open_locks() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


at_fork(after_in_child=_open_locks)

# C functions


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    """Elsewhere a lookup goes through all that a library links against. On Windows it does not."""
    if not IS_WINDOWS:
        return [ctypes.CDLL(torch._C.__file__)]
    loaded = ctypes.CDLL("kernel32").GetModuleHandleW
    loaded.argtypes, loaded.restype = [ctypes.c_wchar_p], ctypes.c_void_p
    names = ["torch_cpu.dll", "libiomp5md.dll", "libomp.dll", "msvcp140.dll", "kernel32.dll"]
    return [ctypes.CDLL(name, handle=handle) for name in names if (handle := loaded(name))]


def c_function(name: str) -> int:
    """The address of a function of torch, its OpenMP or its C runtime; 0 if there is none."""
    for library in _libraries():
        if hasattr(library, name):
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    return 0


YIELD = "SwitchToThread" if IS_WINDOWS else "sched_yield"
# Each takes the address of a `std::mutex`, and gives 0 if it has succeeded.
LOCK_MUTEX, TRY_MUTEX, UNLOCK_MUTEX = (
    ("_Mtx_" if IS_WINDOWS else "pthread_mutex_") + name for name in ("lock", "trylock", "unlock")
)
MUTEX_BYTES = {"win32": 80, "darwin": 64}.get(
    sys.platform, 40 if platform.machine() == "x86_64" else 48
)

# Signals


def swap_handler(number: int, handler: Any) -> None:
    """Change a signal's Python handler alone. `signal.signal` also displaces one of C's."""
    if IS_WINDOWS:
        install = ctypes.CDLL("ucrtbase").signal
        install.argtypes, install.restype = [ctypes.c_int, ctypes.c_void_p], ctypes.c_void_p
        ask = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
        before = ask(number)
        signal.signal(number, handler)
        install(number, before)
    else:
        action = (ctypes.c_uint64 * 64)()  # Room for any system's `struct sigaction`.
        _libraries()[0].sigaction(number, None, action)
        signal.signal(number, handler)
        _libraries()[0].sigaction(number, action, None)


# Pages

HUGE_PAGE = 2 << 20


def own_pages(size: int) -> torch.Tensor | None:
    """Zeroed bytes outside the heap, on huge pages if they fill one. Only Linux gives those."""
    if sys.platform != "linux":
        return None
    if size < HUGE_PAGE:
        return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # It would keep the holes that folding weights leaves.
    pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    start = -memory.data_ptr() % HUGE_PAGE
    with contextlib.suppress(OSError):  # It is only advice, which some systems do not take.
        pages.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size]


def release_library_pages(address: int) -> None:
    """Let go of the code and constants of the library at this address, until they are used again.

    Only Linux is known to read such pages from the file anew.
    """
    if sys.platform != "linux":
        return
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    with contextlib.suppress(OSError):
        for start, end in _unwritten_mappings(address):
            advise(start, end - start, mmap.MADV_DONTNEED)


def _unwritten_mappings(address: int) -> list[list[int]]:
    """Each is a start and an end. A library's follow each other, and have its device and inode."""
    with open("/proc/self/maps", "rb") as listing:
        for (_, inode), lines in itertools.groupby(map(bytes.split, listing), lambda x: x[3:5]):
            own = [([int(x, 16) for x in span.split(b"-")], access) for span, access, *_ in lines]
            code = [span for span, access in own if access == b"r-xp"]
            if int(inode) and any(start <= address < end for start, end in code):
                constants = [span for span, access in own if access == b"r--p"]
                return code + constants[:-1]  # The loader has written addresses into the last.
    return []


def is_out_of_memory(error: Exception) -> bool:
    """On the CPU, only the text tells: that of torch's allocator, or of a failed mapping."""
    marks = ["DefaultCPUAllocator", os.strerror(errno.ENOMEM)]
    if IS_WINDOWS:
        marks += [f"error code: <{code}>" for code in (8, 1455)]  # No memory, no paging file.
    return isinstance(error, torch.OutOfMemoryError) or any(mark in str(error) for mark in marks)
