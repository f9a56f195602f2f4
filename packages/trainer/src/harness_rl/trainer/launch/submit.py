"""Start a job, after refusing what it would refuse and preparing its tasks, so that neither is billed."""

from dataclasses import replace
from pathlib import Path

import huggingface_hub as hf

from harness_rl.common.errors import HarnessRLError, InputError
from harness_rl.common.settings import did_you_mean
from harness_rl.evaluator.running.overrides import changed, parse_changes
from harness_rl.sandbox_prep import TaskSet
from harness_rl.trainer import hub, preflight
from harness_rl.trainer.checks import model, tasks
from harness_rl.trainer.checks.facts import Facts
from harness_rl.trainer.config.loader import load_recipe, path_values
from harness_rl.trainer.config.plan import Plan, as_toml, divide_machine, same_experiment
from harness_rl.trainer.config.recipe import Recipe
from harness_rl.trainer.hub.repository import Repository
from harness_rl.trainer.launch.archives import Archive, pack_task_sets
from harness_rl.trainer.launch.checkout import JOB_ROOT, Checkout
from harness_rl.trainer.launch.job import Job

_NO_FOLDER = Path("/nonexistent")
"""A job starts with an empty disk, whatever runs this machine has."""


def submit(job: Job, source: Archive, checkout: Checkout, meanings: list[Recipe], changes: list[str]) -> str:
    """Start the job, and return what to tell the user. `meanings` are for training, and `changes` for an evaluation."""
    run, sources = Repository(job.repository), Repository(job.source_repository)
    hardware = _find_hardware(run, job.flavor)
    if meanings:
        recipe, sets = _check_training(meanings, hardware, checkout)
        job = replace(job, recipe=as_toml(checkout.moved(recipe)))
    else:
        sets = _check_evaluation(job.kind, run, changes, hardware, checkout)
    tasks = pack_task_sets(sets, checkout.root)

    held = sources.open_for_writing(private=True)
    if not held.private:
        raise InputError(f"{sources.name} is public, and would get this checkout; make it private")
    if new := {name: content for name, content in filter(None, (source, tasks)) if name not in held.files}:
        sources.commit("Add the source of a job", held, new)
    request = replace(job, tasks_archive=tasks.name if tasks else None).request(str(hf.get_token()))
    with run.asking("start a job for"):
        started = hf.HfApi().run_job(**request)

    name, price = f"{started.owner.name}/{started.id}", ""
    if hardware.unit_label == "minute":
        hourly = hardware.unit_cost_usd * 60
        price = f"The machine costs ${hourly:.2f} an hour, so at most ${hourly * job.seconds / 3600:,.2f}.\n"
    return (
        f"{price}Started {started.url}\nFollow it with `hf jobs logs {name}`, and stop it with `hf jobs cancel {name}`."
    )


def _find_hardware(run: Repository, flavor: str) -> hf.JobHardwareInfo:
    with run.asking("list the hardware for a job for"):
        offered = {each.name: each for each in hf.HfApi().list_jobs_hardware()}
    if flavor not in offered:
        hint = did_you_mean(flavor, offered) or "; `hf jobs hardware` lists it"
        raise InputError(f"--flavor: the Hub has no hardware called {flavor!r}{hint}")
    return offered[flavor]


def _check_training(
    meanings: list[Recipe], hardware: hf.JobHardwareInfo, checkout: Checkout
) -> tuple[Recipe, dict[str, TaskSet]]:
    """Make a run's checks for the job's machine. Returns its recipe, and the task sets, which are now prepared."""
    recipe, earlier = meanings[0], None
    gpus = _gpus_for(recipe, hardware)
    engine = recipe.engine if recipe.engine != "auto" else "vllm" if gpus else "cpu"
    division = divide_machine(recipe, gpus)
    run = Repository(str(recipe.hub_repo))
    if saved := run.open_for_writing(private=recipe.hub_private).checkpoints():
        earlier = checkout.brought_back(hub.read_record(run.name, None)[0])
        recipe = same_experiment(load_recipe(earlier.recipe), meanings)
        if (step := max(saved)) >= recipe.steps:
            raise InputError(f"{run.name} is already at step {step}; ask for more with --steps")
    recipe_there, stored_in = recipe.model_copy(update={"engine": engine}), run.name if earlier else None
    plan = Plan(recipe_there, _NO_FOLDER, earlier, *division, gpus, stored_in)
    facts = Facts(plan, rented=gpus)
    if refusals := [error for _, error in preflight.outcomes(facts) if error]:
        kind = InputError if any(isinstance(error, InputError) for error in refusals) else HarnessRLError
        raise kind("\n".join(map(str, refusals)))
    return recipe, facts.tasks


def _check_evaluation(
    kind: str, run: Repository, changes: list[str], hardware: hf.JobHardwareInfo, checkout: Checkout
) -> dict[str, TaskSet]:
    """Returns the run's task sets, which are now prepared."""
    listing = run.listing()
    run.open_for_writing(private=listing.private)  # for the results
    if not listing.checkpoints():
        if kind == "evaluate":
            raise InputError(f"{run.name} has no checkpoint to evaluate yet")
        return {}
    record = hub.read_record(run.name, None)[0]
    for key, table, name in path_values(record.recipe):
        elsewhere = table[name].startswith("/") and not table[name].startswith(f"{JOB_ROOT}/")
        if elsewhere and key.startswith(("model", "chat_template", "tasks")):
            raise InputError(f"{key}: the job would not have {table[name]}; evaluate this run where it was trained")
    record = checkout.brought_back(record)
    parsed = parse_changes(changes)
    settings = changed(record.episode, parsed).model_dump() | changed(record.policy, parsed).model_dump()
    recipe = load_recipe(record.recipe).model_copy(update=settings)
    if getattr(recipe.tasks, split := "test" if kind == "evaluate" else "validation") is None:
        raise InputError(f"{run.name} was trained with no tasks.{split}, so a job has nothing to {kind} it on")
    facts = Facts(Plan(recipe, _NO_FOLDER, record, "adapter", fetch_from=run.name), rented=_gpus_for(recipe, hardware))
    for check in (model.check_access, tasks.check_sources, tasks.fetch_task_sets):
        check(facts)
    return facts.tasks


def _gpus_for(recipe: Recipe, hardware: hf.JobHardwareInfo) -> list[float]:
    """GiB of each. The Hub gives the memory of them all together, as in "282 GB"."""
    if hardware.accelerator is None or hardware.accelerator.type != "gpu":
        if recipe.engine == "vllm" and recipe.server.url is None:
            raise InputError(f"--flavor: engine=vllm needs a GPU, and {hardware.name} has none")
        return []
    count = int(hardware.accelerator.quantity)
    return [float(hardware.accelerator.vram.split()[0]) / count] * count
