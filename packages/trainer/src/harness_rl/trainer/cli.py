"""The `trainer` command. Nothing here imports torch, so `--help` and `--dry-run` are quick."""

import json as json_module
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from harness_rl.common.commands import run_command
from harness_rl.common.errors import InputError, exit_on_error
from harness_rl.common.terminal import say, show, show_json
from harness_rl.trainer.doctor.command import doctor
from harness_rl.trainer.export import export
from harness_rl.trainer.launch import hf_jobs
from harness_rl.trainer.use.commands import chat, serve

app = App(name="trainer", default_parameter=Parameter(negative=()), version_flags=())
app.command(doctor)
app.command(export)
app.command(chat)
app.command(serve)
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
    network: Literal["none", "verifier", "all"] | None = None,
    dry_run: bool = False,
    json: bool = False,
) -> None:
    """Train a policy inside an agent harness, with asynchronous GRPO.

    Parameters
    ----------
    recipe
        A recipe's name or a TOML file. The default is the largest that the GPUs hold, and starter-short without one.
    steps
        Optimizer steps in all. A larger number continues the run in --out.
    out
        The run's folder. The default is a new one under runs/.
    overrides
        Change one key of the recipe, as in --set lora.rank=64. Can be repeated.
    resume
        Continue this run, a folder or OWNER/REPO on the Hub, from its last whole checkpoint.
    network
        Who may reach public hosts from the local sandbox. Short for --set sandbox_options.network=...
    dry_run
        Print the resolved recipe and the plan for the GPUs' memory, and stop.
    json
        With --dry-run, print it as JSON.
    """
    from harness_rl.trainer.checks.names import check_dry_run
    from harness_rl.trainer.config.plan import describe, make_plan
    from harness_rl.trainer.resume import plan_to_resume

    if json and not dry_run:
        raise InputError("--json goes with --dry-run; a run's figures are in its metrics.jsonl")
    changes = [*(overrides or []), *([] if steps is None else [f"steps={steps}"])]
    if network:
        changes.append(f'sandbox_options.network="{network}"')
    plan = make_plan(recipe, changes, out) if resume is None else plan_to_resume(resume, recipe, changes, out)
    if dry_run:
        memory = check_dry_run(plan)
        show_json(plan.recipe.model_dump(mode="json")) if json else show(describe(plan, memory))
        return
    from harness_rl.trainer.run.collapse import GoingBack
    from harness_rl.trainer.train import train

    environment = dict(os.environ)
    try:
        train(plan)
    except GoingBack as collapse:
        # An ordinary resume in a new process, which has nothing left of the GPU's memory or the ranks' group.
        say(f"warning: {collapse}")
        resumption = ["-P", "-m", "harness_rl.trainer.cli", f"--resume={plan.folder.absolute()}"]
        os.execve(sys.executable, [sys.executable, *resumption], environment)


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
        Tasks with solutions; a run, an evaluation or a Harbor job, for its successful episodes; ATIF trajectories; or
        rows of messages, or of input_ids and labels, as Parquet, JSONL or hf:OWNER/NAME/FOLDER. All of it is used,
        unless warm_start.examples is set. The default is the recipe's warm start, or else all the training tasks'
        solutions.
    recipe
        A recipe's name or a TOML file.
    out
        The run's folder. The default is a new one under runs/.
    overrides
        Change one key of the recipe, as in --set warm_start.epochs=2. Can be repeated.
    """
    from harness_rl.trainer.config.loader import load_recipe
    from harness_rl.trainer.config.plan import make_plan
    from harness_rl.trainer.train import warm_start

    everything, changes = "warm_start.examples=all", overrides or []
    if source:
        changes = [everything, f"warm_start.source={json_module.dumps(source, ensure_ascii=False)}", *changes]
    plan = make_plan(recipe, changes, out)
    if not plan.recipe.warm_start.examples:
        plan = replace(plan, recipe=load_recipe(plan.recipe.model_dump(mode="json"), [everything]))
    warm_start(plan)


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
    from harness_rl.trainer.config.plan import make_plan
    from harness_rl.trainer.pilot import run_pilot

    result = run_pilot(make_plan(recipe, [f"steps={steps}", *(overrides or [])], out), minutes, n, attempts)
    show_json(result.model_dump(mode="json")) if json else show(result.text())
    if result.comparison.verdict is None:
        sys.exit(3)


def main(arguments: list[str] | None = None) -> None:
    with exit_on_error():
        run_command(app, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
