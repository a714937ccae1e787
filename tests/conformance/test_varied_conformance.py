"""A slice of `make varied-conformance`. Torch's samples freeze its flags, so it has a process."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_no_entry_is_wrong_and_nearly_all_serve_new_sizes():
    folders = [HERE.parent, HERE.parent / "contract", *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, HERE / "varied_conformance.py", "--here", "--every", "134"]
    path = os.pathsep.join(map(str, folders))
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
