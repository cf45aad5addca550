"""Run another program from a test."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*command, cwd=ROOT, **variables):
    """Return what it prints. It has to succeed."""
    options = {"cwd": cwd, "env": os.environ | variables, "capture_output": True, "text": True}
    result = subprocess.run(list(map(str, command)), **options)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout
