"""Pages of LLVM's library are let go of only if the file has all that is in them."""

import re
import sys
from pathlib import Path

import pytest

from eagertrace.ops.private import llvmlite_private, system

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mappings")


def kilobytes(field):
    """Of each mapping, by its start."""
    pattern = rf"(?ms)^([0-9a-f]+)-.*?^{field}: +(\d+) kB"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text())
    return {int(start, 16): int(size) for start, size in found}


def test_nothing_that_was_written_is_released():
    starts = [start for start, _ in system._unwritten_mappings(llvmlite_private.CODE_ADDRESS)]
    if not starts:
        pytest.skip("an emulator lists no mapping as code")
    written = kilobytes("Anonymous")
    assert not any(written.get(start) for start in starts)


def test_memory_that_is_no_library_is_left_alone():
    assert not system._unwritten_mappings(id(object()))
