"""A short soak, with every fault of the machine once."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[3] / "benchmarks" / "soak.py"


@pytest.mark.slow
def test_no_wrong_grade_no_unearned_try_and_nothing_left_behind():
    command = [sys.executable, SOAK, "40", "--opencodes", "1", "--verifier-seconds", "10"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["findings"], summary["episodes"], done.returncode) == ([], 40, 0)
    assert {"killed sandbox", "killed engine", "killed proxy", "full disk", "pause"} <= summary["faults"].keys()
    assert sum(summary["endings"].values()) >= 30
