"""`EXAMPLES=5000 pytest tests/programs` searches for longer, from a fresh seed."""

import collections
import os

from compiled import native_programs
from hypothesis import HealthCheck, given, settings
from random_programs import programs
from stages import check_stages

EXAMPLES = int(os.environ.get("EXAMPLES", "0"))


def test_every_stage_agrees_with_eager():
    recent = collections.deque(maxlen=200)  # Kept alive, so that programs share compiled kernels.

    @settings(
        max_examples=EXAMPLES or 150,
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def check(program):
        recent.append(check_stages(program))

    check()
    assert sum(native_programs(traced) > 0 for traced in recent) > len(recent) / 2
