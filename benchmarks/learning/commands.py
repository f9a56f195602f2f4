"""The real commands, as the learning experiments run them. A run that is there already is continued."""

import subprocess
import sys


def run(program, *arguments):
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def train(folder, *settings, command=()):
    changes = [f"--set={setting}" for setting in ("harness=shell", *settings)]
    run("trainer", *command, "--recipe", "starter", "--out", folder, *changes)


def train_from(adapter, folder, *settings):
    train(folder, f"start_from={adapter}", "warm_start.examples=0", *settings)


def evaluate(folder, checkpoint, split):
    """Evaluate one checkpoint alone, and give the folder of its results."""
    only = ["--checkpoint", checkpoint, "--baseline", checkpoint]
    run("evaluator", "--run", folder, "--tasks", split, "--n", 250, *only)
    results = (folder / "eval" / ("" if split == "test" else split)).glob("checkpoint-*")
    return (min if checkpoint == "start" else max)(results, key=lambda path: int(path.name.rpartition("-")[2]))
