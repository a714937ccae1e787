"""Threads that share a model's weights neither crash nor leave a traced function stale."""

import os
import subprocess
import sys

import weight_races

SECONDS = 60 if "EAGERTRACE_FULL" in os.environ else 0.3


def test_races():
    command = [sys.executable, weight_races.__file__, str(SECONDS)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
