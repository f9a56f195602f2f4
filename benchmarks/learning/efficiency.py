"""Does the efficiency bonus remove needless steps?

    uv run trainer sft --recipe starter --out runs/warm
    uv run python benchmarks/learning/efficiency.py runs/warm/checkpoints/checkpoint-0 runs/efficiency

It teaches that adapter to list its folder before a task and to print its answer afterwards, each three times in five.
Then RL runs with no bonus, a large one and the reference run's, and the large one is compared with the others and with
the start. Choose settings with `--split validation`.
"""

import argparse
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import evaluate, run, train, train_from

from harness_rl.common.telemetry import switch_off_telemetry
from harness_rl.sandbox_prep import load_tasks

EXAMPLES = 64
ROOM = ["max_model_calls=6"]
# The bonus shows best where every episode is right, and the contrast sampler passes those tasks over.
RL = ["task_sampling=uniform", "steps=24", "learning_rate=5e-5", "schedule=linear", "row_tokens=1024"]
ARMS = {
    "control": ["reward=correctness"],
    "bonus": ["reward_options.weight=0.9", "reward_options.budget=3"],
    "reference": [],
}


def write_needless_solutions(folder):
    choose = random.Random(0)
    for task in choose.sample(load_tasks("starter:train").tasks, EXAMPLES):
        script = shutil.copytree(task.path, folder / task.name, dirs_exist_ok=True) / "solution/solve.sh"
        lines = script.read_text().splitlines()
        header = [line for line in lines if line.startswith("#")]
        before, after = ([command] if choose.random() < 0.6 else [] for command in ("ls", "cat answer.txt"))
        script.write_text("\n".join([*header, *before, *lines[len(header) :], *after]) + "\n")


def main(adapter, out, settings, split):
    start = out / "start/checkpoints/checkpoint-0"
    if not start.exists():
        write_needless_solutions(out / "solutions")
        source = [f"warm_start.source={out / 'solutions'}", f"warm_start.examples={EXAMPLES}"]
        train(out / "start", *ROOM, f"start_from={adapter}", *source, "warm_start.learning_rate=3e-4", command=["sft"])

    def arm(name):
        train_from(start, out / name, *ROOM, *RL, *settings, *ARMS[name])
        return evaluate(out / name, "final", split)

    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(ARMS, pool.map(arm, ARMS), strict=True))
    bonus = results.pop("bonus")
    for other in (*results.values(), evaluate(out / "bonus", "start", split)):
        print(run("evaluator", "compare", other, bonus))


if __name__ == "__main__":
    switch_off_telemetry()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--set", dest="settings", action="append", default=[], help="for every run")
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    main(**vars(parser.parse_args()))
