"""Every pipeline, killed at random moments and run out of disk."""

import json
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

from analysis_lib.runner.notebook_parameters import shipped_pipelines

ALONE = ["unshare", "--map-root-user", "--mount"]


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["kill", "full"])
def test_the_same_call_finishes_as_an_unbroken_run(tmp_path, mishap):
    command = [sys.executable, ROOT / "tests/mishaps.py", mishap, tmp_path]
    if mishap == "full":
        if (
            not shutil.which("unshare")
            or subprocess.run([*ALONE, "mount", "-t", "tmpfs", "tmpfs", tmp_path]).returncode
        ):
            pytest.skip("this system does not let a process mount a disk of its own")
        command = [*ALONE, *command]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    struck = json.loads(result.stdout.splitlines()[-1])
    assert struck.keys() == shipped_pipelines().keys() and all(struck.values())
