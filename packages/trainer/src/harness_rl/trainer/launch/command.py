"""`trainer launch hf-jobs`."""

import json as json_module
import tomllib
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from harness_rl.sandbox_prep.errors import InputError

if TYPE_CHECKING:
    from harness_rl.trainer.launch.job import Job
    from harness_rl.trainer.recipe import Recipe


def hf_jobs(
    kind: Literal["train", "evaluate", "watch"] = "train",
    *,
    repo: str | None = None,
    recipe: str | None = None,
    steps: int | None = None,
    overrides: Annotated[list[str] | None, Parameter(name="--set")] = None,
    n: int | None = None,
    sandboxes: int = 8,
    flavor: str | None = None,
    timeout: str = "6h",
    image: str = "vllm/vllm-openai:v0.35.0",
    namespace: str | None = None,
    dry_run: bool = False,
    json: bool = False,
) -> None:
    """Run training, an evaluation or the watcher as one Hugging Face Job, from this checkout. Jobs are billed.

    Parameters
    ----------
    kind
        What the job does.
    repo
        OWNER/NAME of the run's repository. Training resumes from it if it has a checkpoint. Default: hub_repo.
    recipe
        For training, a recipe's name or a TOML file. Default: lfm.
    steps
        For training, optimizer steps in all.
    overrides
        Change one key of the recipe, or one setting of the evaluation. Can be repeated.
    n
        For an evaluation, the tasks to play. Default: 250, and 100 for the watcher.
    sandboxes
        Episodes at once. Each holds a billed sandbox, which counts against your quota of jobs.
    flavor
        The hardware. Default: h200x2 for training, and h200 otherwise.
    timeout
        When the job is ended.
    image
        It needs Python, and for vLLM a CUDA toolkit.
    namespace
        The organization that pays. Default: you.
    dry_run
        Print what would be sent, and stop. The Hub is not called.
    json
        With --dry-run, print it as JSON.
    """
    from harness_rl.trainer.hub.repository import Repository
    from harness_rl.trainer.launch.checkout import Checkout
    from harness_rl.trainer.launch.job import Job
    from harness_rl.trainer.plan import as_toml

    training = kind == "train"
    unused = {"--n": n} if training else {"--recipe": recipe, "--steps": steps}
    if flag := next((flag for flag, value in unused.items() if value is not None), None):
        raise InputError(f"{flag} has no effect on a job to {kind}; leave it out")
    if json and not dry_run:
        raise InputError("--json goes with --dry-run")
    if sandboxes < 1 or (n is not None and n < 1):
        raise InputError("--sandboxes and --n must be at least 1")
    checkout, changes = Checkout.here(), ["sandbox=hf-sandbox", *(overrides or [])]
    if training:
        changes.insert(0, f"in_flight={sandboxes}")
        changes += [f"{key}={value}" for key, value in (("hub_repo", repo), ("steps", steps)) if value is not None]
        chosen = checkout.moved(_training_recipe(recipe or "lfm", changes))
        repo, arguments, bill = chosen.hub_repo, [], _training_bill(chosen)
    else:
        chosen, n = None, n or (250 if kind == "evaluate" else 100)
        arguments = [f"--n={n}", f"--concurrency={sandboxes}", *_evaluation_changes(changes)]
        episodes = f"{2 * n} episodes in all" if kind == "evaluate" else f"{n} episodes for each checkpoint"
        bill = f"{sandboxes} at once; {episodes}"
    if repo is None:
        raise InputError("a job's disk is lost when it ends; name a Hub repository for the run with --repo OWNER/NAME")
    name, archive = checkout.archive()
    hardware = flavor or ("h200x2" if training else "h200")
    text = as_toml(chosen) if chosen else None
    job = Job(kind, Repository(repo).name, arguments, text, name, image, hardware, timeout, namespace)
    bill += ". An episode starts one, and another if its verifier is separate."
    shown = {
        "upload": {"repository": job.source_repository, "private": True, "name": name, "files": checkout.files},
        "run_job": job.request("***"),
        "billed_sandboxes": bill,
    }
    if not dry_run:
        print(f"Billed sandboxes: {bill}\n{_submit(job, archive, chosen)}")
    elif json:
        print(json_module.dumps(shown, indent=2, default=lambda volume: volume.to_dict()))
    else:
        print(f"Would upload the {len(checkout.files)} files that git tracks to the private {job.source_repository},")
        print(f"as {name} ({len(archive) / 1e6:.1f} MB), and call huggingface_hub.run_job with:")
        print(json_module.dumps(shown["run_job"], indent=2, default=lambda volume: volume.to_dict()))
        print(f"Billed sandboxes: {bill}")


def _training_recipe(source: str, changes: list[str]) -> "Recipe":
    from harness_rl.sandbox_prep import load_tasks
    from harness_rl.trainer.recipe_loader import load_recipe

    recipe = load_recipe(source, changes)
    recipe.reward_function()
    if recipe.sandbox in ("local", "docker"):
        raise InputError(f"sandbox={recipe.sandbox} cannot start inside a job's container; leave it at hf-sandbox")
    # SmolDataEnvs names its images, and is too large to fetch for a check.
    if recipe.sandbox == "hf-sandbox" and not recipe.tasks.train.startswith("smoldata"):
        for task in load_tasks(recipe.tasks.train, sandbox=recipe.sandbox).tasks:
            definition = tomllib.loads((task.path / "task.toml").read_text(encoding="utf-8-sig"))
            if not definition.get("environment", {}).get("docker_image"):
                raise InputError(f"tasks.train: hf-sandbox builds no images, and {task.name} names no docker_image")
    return recipe


def _training_bill(recipe: "Recipe") -> str:
    episodes = recipe.steps * recipe.rows_per_step * recipe.trainer_gpus * recipe.group_size
    return (
        f"{recipe.in_flight} at once; about {episodes} episodes if a row holds one group, and more for groups that are "
        "dropped and for solutions that a warm start plays"
    )


def _evaluation_changes(changes: list[str]) -> list[str]:
    from harness_rl.evaluator.running.overrides import changed, parse_changes
    from harness_rl.rollout import EpisodeSettings

    changed(EpisodeSettings(), parse_changes(changes))
    return [f"--set={change}" for change in changes]


def _submit(job: "Job", archive: bytes, recipe: "Recipe | None") -> str:
    """Whatever the job would refuse after minutes of billed start-up is refused before it."""
    import huggingface_hub as hf

    from harness_rl.trainer import hub
    from harness_rl.trainer.hub.repository import Repository
    from harness_rl.trainer.plan import require_same_experiment
    from harness_rl.trainer.recipe_loader import load_recipe

    run = Repository(job.repository)
    listing = run.open_for_writing(private=recipe.hub_private) if recipe else run.listing()
    if recipe and recipe.hub_private and not listing.private:
        raise InputError(f"{run.name} is public; name a private repository, or set hub_private=false")
    if recipe and not listing.unused:
        require_same_experiment(load_recipe(hub.read_record(run.name, None)[0].recipe), recipe)
    if job.kind == "evaluate" and not listing.checkpoints():
        raise InputError(f"{run.name} has no checkpoint to evaluate yet")
    source = Repository(job.source_repository)
    held = source.open_for_writing(private=True)
    if not held.private:
        raise InputError(f"{source.name} is public, and would get this checkout; make it private")
    if job.archive not in held.files:
        source.commit("Add the source of a job", held, {job.archive: archive})
    with run.asking("start a job for"):
        started = hf.HfApi().run_job(**job.request(str(hf.get_token())))
    name = f"{started.owner.name}/{started.id}"
    return f"Started {started.url}\nFollow it with `hf jobs logs {name}`, and stop it with `hf jobs cancel {name}`."
