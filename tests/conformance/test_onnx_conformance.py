"""A slice of `make onnx-conformance`, in a process of its own as for the other run."""

import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_no_entry_is_exported_wrongly_and_most_export():
    path = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, HERE / "onnx_conformance.py", "--slice"]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert not run.returncode, run.stdout.decode() + run.stderr.decode()
    tried, exported = re.search(rb"Of (\d+) run in float32, (\d+) export", run.stdout).groups()
    assert int(exported) >= 0.6 * int(tried) > 0
