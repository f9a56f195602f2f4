"""Does the analyst recipe make a better agent? Three seeds and their controls, through the real commands, on one GPU.

    uv run python benchmarks/learning/analyst.py runs/analyst

Each seed has its own warm start, and is evaluated sampled and greedily. The other arms begin at the first seed's warm
start, and are evaluated greedily. `taught` and `untaught` are a quarter as long, and the teacher is the first seed's
last policy. Two runs at a time share one server, and the evaluations come last, since they would take from the runs'
ten minutes. The same command goes on where it ended. Choose settings with `--split validation`.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from commands import run

from harness_rl.common.telemetry import switch_off_telemetry
from harness_rl.rollout.records import RunRecord, list_checkpoints, read_metrics
from harness_rl.trainer.config.plan import make_plan
from harness_rl.trainer.policy_server import policy_server

SEEDS = {f"seed-{seed}": seed for seed in (1, 2, 3)}
FIRST = "seed-1"
ARMS = (*SEEDS, "no-bonus", "random", "taught", "untaught")
NO_VALIDATION = "validate_steps=none"
"""It never feeds a step, and the last checkpoint is the one that is evaluated."""
COMPARISONS = [("no-bonus", FIRST), ("start", "random"), ("untaught", "taught")]
RUNS_AT_ONCE, EVALUATIONS_AT_ONCE = 2, 4
"""One alone leaves the machine idle while it starts."""
EVALUATED_IN_FLIGHT = 12
"""Each needs an OpenCode, whose start costs as much as four episodes."""


class Experiment:
    def __init__(self, arguments):
        self.out, self.settings, self.split, self.n = arguments.out, arguments.settings, arguments.split, arguments.n
        # The server is sized for the adapters and the episodes of all that share it.
        plan = make_plan("analyst", [*self.settings, "max_staleness=10", "in_flight=128"], None)
        self.recipe, self.server = plan.recipe, policy_server(replace(plan, folder=self.out / "server"))

    def trainer(self, arm, *settings, command=()):
        changes = [f"--set={each}" for each in (NO_VALIDATION, *self.settings, f"seed={SEEDS.get(arm, 1)}", *settings)]
        run("trainer", *command, "--recipe", "analyst", "--out", self.out / arm, *changes)

    def warm_start(self, arm):
        if arm in SEEDS and not list_checkpoints(self.out / arm):
            self.trainer(arm, command=["sft"])

    def changes(self, arm):
        if arm in SEEDS:
            return []
        first, short = list_checkpoints((self.out / FIRST).resolve()), max(1, self.recipe.steps // 4)
        own = {
            "no-bonus": ["reward=correctness"],
            "random": ["reward=chance:reward", "on_collapse=continue"],
            "taught": [f"steps={short}", f"teacher={first[max(first)]}"],
            "untaught": [f"steps={short}"],
        }
        return [f"start_from={first[0]}", "warm_start.examples=0", "warm_start.source=none", *own[arm]]

    def train(self, arm):
        if not (list_checkpoints(self.out / arm) and RunRecord.read(self.out / arm).finished):
            self.trainer(arm, *self.changes(arm), f"server.url={self.server.url}")
        rows, seconds = read_metrics(self.out / arm), RunRecord.read(self.out / arm).seconds["rl"]
        played = sum(row.get("episode_count", 0) for row in rows)  # none ends while the trainer is far behind
        print(f"{arm}: {len(rows)} steps and {played:.0f} episodes in {seconds / 60:.1f} minutes of RL", flush=True)

    def evaluate(self, arm):
        """The folders of its greedy results, the start's first."""
        which = ["--greedy"] if arm in SEEDS else ["--set", "temperature=0", "--baseline", "final"]
        options = ["--tasks", self.split, "--n", self.n, "--concurrency", EVALUATED_IN_FLIGHT]
        command = ["evaluator", "--run", self.out / arm, "--server", self.server.url, *options, *which]
        print(run(*command), flush=True)
        result = json.loads(run(*command, "--json"))
        return (result["greedy"] or result)["folders"]


def main(arguments):
    experiment, arms = Experiment(arguments), [arm for arm in ARMS if arm in arguments.arms]
    with ThreadPoolExecutor(EVALUATIONS_AT_ONCE) as others, ThreadPoolExecutor(RUNS_AT_ONCE) as runs:
        warm_starts, trained = {arm: others.submit(experiment.warm_start, arm) for arm in arms}, {}

        def train(arm):
            warm_starts[arm if arm in SEEDS else FIRST].result()
            if arm == "taught":
                trained[FIRST].result()
            experiment.train(arm)

        with experiment.server:
            for arm in arms:
                trained[arm] = runs.submit(train, arm)
            for arm in arms:
                trained[arm].result()
            results = dict(zip(arms, others.map(experiment.evaluate, arms), strict=True))

    if len(seeds := [arguments.out / arm for arm in arms if arm in SEEDS]) > 1:
        print(run("evaluator", "compare", *seeds))
    greedy = {arm: folders[-1] for arm, folders in results.items()} | {"start": results[FIRST][0]}
    for a, b in COMPARISONS:
        if {a, b} <= greedy.keys():
            print(f"{b} against {a}, both greedy:", run("evaluator", "compare", greedy[a], greedy[b]), sep="\n")


if __name__ == "__main__":
    switch_off_telemetry()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS, help=f"{FIRST} is always one")
    parser.add_argument("--set", dest="settings", action="append", default=[], help="for every run")
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--n", type=int, default=250, help="tasks to evaluate")
    parsed = parser.parse_args()
    parsed.arms = {FIRST, *parsed.arms}
    main(parsed)
