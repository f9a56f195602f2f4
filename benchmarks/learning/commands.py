"""The real commands, as the learning experiments run them. A run that is there already is continued."""

import json
import subprocess
import sys
from pathlib import Path


def run(program, *arguments):
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def train(folder, *settings, command=()):
    changes = [f"--set={setting}" for setting in ("harness=shell", *settings)]
    run("trainer", *command, "--recipe", "starter", "--out", folder, *changes)


def train_from(adapter, folder, *settings):
    train(folder, f"start_from={adapter}", "warm_start.examples=0", *settings)


def evaluate(folder, checkpoint, tasks):
    """Where the results of that one checkpoint are."""
    run("evaluator", "--run", folder, "--tasks", tasks, "--n", 250, "--checkpoint", checkpoint, "--baseline", checkpoint)
    return next(path.parent for path in sorted(Path(folder, "eval").rglob("episodes")))


def compare(before, after):
    return json.loads(run("evaluator", "compare", before, after, "--json"))
