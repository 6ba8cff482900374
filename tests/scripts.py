"""Running a script as a user would."""

import os
import pathlib
import subprocess
import sys

from tests.compilation import quick_environment

ROOT = pathlib.Path(__file__).parent.parent


def run(script, folder):
    """What `script` prints, in a process of its own, since it may set JAX's options."""
    options = quick_environment("tensorflow" in script.read_text()) | {
        "MPLBACKEND": "agg"
    }
    done = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env=os.environ | options,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
