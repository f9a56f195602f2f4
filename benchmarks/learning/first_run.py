"""Does a starter recipe learn? The README's commands at three seeds, on the 250 test tasks.

    uv run python benchmarks/learning/first_run.py runs/first

Choose settings with `--split validation`. Keep the machine otherwise idle, or `minutes` ends the runs early.
"""

import argparse
from pathlib import Path

from commands import run

from harness_rl.common.telemetry import switch_off_telemetry


def main(out, recipe, seeds, settings, split, sampled_only):
    folders = [out / f"seed-{seed}" for seed in seeds]
    for seed, folder in zip(seeds, folders, strict=True):
        changes = [f"--set={setting}" for setting in (*settings, f"seed={seed}")]
        print(run("trainer", "--recipe", recipe, "--out", folder, *changes), flush=True)
        greedy = [] if sampled_only else ["--greedy"]
        print(run("evaluator", "--run", folder, "--tasks", split, "--n", 250, *greedy), flush=True)
    if len(folders) > 1:
        print(run("evaluator", "compare", *folders))


if __name__ == "__main__":
    switch_off_telemetry()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--recipe", default="starter-short")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", dest="settings", action="append", default=[], help="for every run")
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--sampled-only", action="store_true", help="halves the evaluations")
    main(**vars(parser.parse_args()))
