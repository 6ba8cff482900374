"""Running a script as a user would."""

import os
import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).parent.parent


def run(script, folder):
    """What `script` prints, in a process of its own, since it may set JAX's options."""
    options = {"MPLBACKEND": "agg"}
    done = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env=os.environ | options,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
