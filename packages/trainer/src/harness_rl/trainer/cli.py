"""The `trainer` command. Nothing here imports torch, so `--help` and `--dry-run` are quick."""

import json as json_module
import multiprocessing
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

from harness_rl.sandbox_prep.errors import InputError, exit_on_error
from harness_rl.trainer.doctor.command import doctor
from harness_rl.trainer.export import export
from harness_rl.trainer.launch import hf_jobs
from harness_rl.trainer.libraries import tune_libraries

if multiprocessing.current_process().name != "MainProcess":
    tune_libraries("cpu")  # TRL's rollout process imports this module before all else, and never needs vLLM

app = App(name="trainer", default_parameter=Parameter(negative=()), version_flags=())
app.command(doctor)
app.command(export)
app.command(App(name="launch", help="Run this checkout on hired machines."))
app["launch"].command(hf_jobs)

Overrides = Annotated[list[str] | None, Parameter(name="--set")]


@app.default
def train(
    *,
    recipe: str | None = None,
    steps: int | None = None,
    out: Path | None = None,
    overrides: Overrides = None,
    resume: str | None = None,
    dry_run: bool = False,
    json: bool = False,
) -> None:
    """Train a policy inside an agent harness, with asynchronous GRPO.

    Parameters
    ----------
    recipe
        A recipe's name or a TOML file. The default is lfm where the GPUs can hold it, and starter elsewhere.
    steps
        Optimizer steps in all. A larger number continues the run in --out.
    out
        The run's folder. The default is a new one under runs/.
    overrides
        Change one key of the recipe, as in --set lora.rank=64. Can be repeated.
    resume
        Continue this run, a folder or OWNER/REPO on the Hub, from its last whole checkpoint.
    dry_run
        Print the resolved recipe and stop.
    json
        With --dry-run, print it as JSON.
    """
    from harness_rl.trainer.plan import describe, make_plan

    if json and not dry_run:
        raise InputError("--json goes with --dry-run; a run's figures are in its metrics.jsonl")
    changes = [*(overrides or []), *([] if steps is None else [f"steps={steps}"])]
    plan = make_plan(recipe, changes, out, resume)
    if dry_run:
        print(json_module.dumps(plan.recipe.model_dump(mode="json"), indent=2) if json else describe(plan))
        return
    from harness_rl.trainer import job

    job.train(plan)


@app.command
def sft(
    *,
    source: Annotated[str | None, Parameter(name="--from")] = None,
    recipe: str | None = None,
    out: Path | None = None,
    overrides: Overrides = None,
) -> None:
    """Train a run's start policy on demonstrations, and stop. `trainer --out` goes on from it with RL.

    Parameters
    ----------
    source
        Tasks with solutions; a run or an evaluation, for its successful episodes; or rows of input_ids and labels, as
        Parquet, JSONL or hf:OWNER/NAME/FOLDER. All of it is used, unless warm_start.examples is set. The default is the
        recipe's warm start, or else all the training tasks' solutions.
    recipe
        A recipe's name or a TOML file.
    out
        The run's folder. The default is a new one under runs/.
    overrides
        Change one key of the recipe, as in --set warm_start.epochs=2. Can be repeated.
    """
    from harness_rl.trainer import job
    from harness_rl.trainer.plan import make_plan
    from harness_rl.trainer.recipe_loader import load_recipe

    everything, changes = "warm_start.examples=all", overrides or []
    if source:
        changes = [everything, f"warm_start.source={json_module.dumps(source, ensure_ascii=False)}", *changes]
    plan = make_plan(recipe, changes, out)
    if not plan.recipe.warm_start.examples:
        plan = replace(plan, recipe=load_recipe(plan.recipe.model_dump(mode="json"), [everything]))
    job.warm_start(plan)


@app.command
def pilot(
    *,
    recipe: str | None = None,
    minutes: float = 30,
    steps: int = 1_000_000,
    n: int = 16,
    attempts: int = 1,
    out: Path | None = None,
    overrides: Overrides = None,
    json: bool = False,
) -> None:
    """Try a recipe in a set time: evaluate, train on a few tasks, and evaluate again in the same way.

    Parameters
    ----------
    recipe
        A recipe's name or a TOML file.
    minutes
        For the whole pilot. Training gets what the warm start and the two evaluations leave.
    steps
        End training here, even if time is left.
    n
        Tasks in each of the three groups: trained on, transfer and held out.
    attempts
        Episodes for each task in each evaluation.
    out
        A new folder. The default is one under runs/.
    overrides
        Change one key of the recipe, as in --set harness=shell. Can be repeated.
    json
        Print the result as JSON.
    """
    from harness_rl.trainer.pilot import run_pilot
    from harness_rl.trainer.plan import make_plan

    result = run_pilot(make_plan(recipe, [f"steps={steps}", *(overrides or [])], out), minutes, n, attempts)
    print(result.model_dump_json(indent=2) if json else result.text())
    if result.comparison.verdict is None:
        sys.exit(3)


def main(arguments: list[str] | None = None) -> None:
    with exit_on_error():
        try:
            command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        except CycloptsError as error:
            raise InputError(f"{error} See `trainer --help`.") from None
        command(*bound.args, **bound.kwargs)


if __name__ == "__main__":
    main(sys.argv[1:])
