"""`trainer launch hf-jobs`."""

from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from harness_rl.common.errors import InputError
from harness_rl.common.terminal import show, show_json

if TYPE_CHECKING:
    from harness_rl.trainer.config.recipe import Recipe

_SAVE_MINUTES = 20
"""For a recipe that sets none, since a job can be ended at any time and its disk goes with it."""


def hf_jobs(
    kind: Literal["train", "evaluate", "watch"] = "train",
    *,
    repo: str | None = None,
    recipe: str | None = None,
    steps: int | None = None,
    overrides: Annotated[list[str] | None, Parameter(name="--set")] = None,
    n: int | None = None,
    sandboxes: int | None = None,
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
        Default: the recipe's in_flight for training, and otherwise 8.
    flavor
        The hardware. Default: h200x2 for training, and h200 otherwise.
    timeout
        When the job is ended, as in 90m or 3d. Training saves and stops 15 minutes before that.
    image
        It needs Python with its headers, and a C compiler.
    namespace
        The organization that pays for the job's own machine. Default: you. Sandboxes are always billed to you.
    dry_run
        Print what would be sent, and stop. The Hub is asked for nothing but the small files of a model of your own.
    json
        With --dry-run, print it as JSON.
    """
    from harness_rl.evaluator.running.overrides import changed, parse_changes
    from harness_rl.rollout import EpisodeSettings, default_concurrency
    from harness_rl.trainer.checks.names import check_task_names
    from harness_rl.trainer.config.plan import as_toml
    from harness_rl.trainer.hub.repository import Repository
    from harness_rl.trainer.launch.checkout import Checkout
    from harness_rl.trainer.launch.job import Job
    from harness_rl.trainer.launch.workload import Workload, seconds_of

    training = kind == "train"
    unused = {"--n": n} if training else {"--recipe": recipe, "--steps": steps}
    if flag := next((flag for flag, value in unused.items() if value is not None), None):
        raise InputError(f"{flag} has no effect on a job to {kind}; leave it out")
    if json and not dry_run:
        raise InputError("--json goes with --dry-run")
    if any(count is not None and not 1 <= count <= 100_000 for count in (sandboxes, n)):
        raise InputError("--sandboxes and --n must be at least 1, and at most 100,000")

    checkout, changes = Checkout.here(), ["sandbox=hf-sandbox", *(overrides or [])]
    chosen, meanings, arguments = None, [], []
    if training:
        flags = {"hub_repo": repo, "steps": steps, "in_flight": sandboxes}
        changes += [f"{key}={value}" for key, value in flags.items() if value is not None]
        meanings = _training_recipes(recipe or "lfm", changes)
        chosen = meanings[0]
        repo, settings = chosen.hub_repo, chosen.episode
        work = Workload.of_training(chosen, chosen.in_flight or default_concurrency(settings))
    else:
        settings, n = changed(EpisodeSettings(), parse_changes(changes)), n or (250 if kind == "evaluate" else 100)
        work = Workload(sandboxes or default_concurrency(settings), 2 * n if kind == "evaluate" else n)
        arguments = [f"--n={n}", f"--concurrency={work.sandboxes}", *(f"--set={change}" for change in changes)]
    _require_usable_sandbox(settings.sandbox)
    if repo is None:
        raise InputError("a job's disk is lost when it ends; name a Hub repository for the run with --repo OWNER/NAME")

    text, source = as_toml(checkout.moved(chosen)) if chosen else None, checkout.archive()
    flavor = flavor or ("h200x2" if training else "h200")
    job = Job(kind, Repository(repo).name, arguments, text, source.name, image, flavor, seconds_of(timeout), namespace)
    bill = work.bill(kind, flavor, job.seconds, namespace)
    billed = "\n".join(f"{name.replace('_', ' ').capitalize()}: {sentence}" for name, sentence in bill.items())
    if not dry_run:
        from harness_rl.trainer.launch.submit import submit

        show(billed)
        show(submit(job, source, checkout, meanings, changes))
        return
    if chosen:
        check_task_names(chosen)
    request = job.request("***")
    request["volumes"] = [volume.to_dict() for volume in request["volumes"]]
    if json:
        upload = {"repository": job.source_repository, "private": True, "name": source.name, "files": checkout.files}
        show_json({"upload": upload, "run_job": request, **bill})
        return
    show(
        f"Would prepare the tasks and upload them to the private {job.source_repository}, with the "
        f"{len(checkout.files)} files that git tracks\nas {source.name} ({len(source.content) / 1e6:.1f} MB), and call "
        "huggingface_hub.run_job with:"
    )
    show_json(request)
    show(billed)


def _training_recipes(source: str, changes: list[str]) -> list["Recipe"]:
    """What the command means, and then what it once meant."""
    from harness_rl.trainer.checks.names import check_choices
    from harness_rl.trainer.config.loader import as_first_released, inherited_keys, load_recipe
    from harness_rl.trainer.config.model_choice import as_before, decided, undecided

    recipe = load_recipe(source, changes)
    if recipe.save_minutes is None:
        changes = [f"save_minutes={_SAVE_MINUTES}", *changes]
        recipe = load_recipe(source, changes)
    check_choices(recipe)
    open_keys = undecided(recipe, inherited_keys(source, changes))
    recipe = decided(recipe, open_keys) if open_keys else recipe
    return [recipe, *(as_before(former, open_keys, recipe) for former in as_first_released(source, changes))]


def _require_usable_sandbox(name: str) -> None:
    if name in ("local", "docker"):
        raise InputError(f"sandbox={name} cannot start inside a job's container; leave it at hf-sandbox")
    if name != "hf-sandbox" and ":" not in name:
        raise InputError(f"sandbox={name}: a job has no key but your Hub token; leave it at hf-sandbox")
