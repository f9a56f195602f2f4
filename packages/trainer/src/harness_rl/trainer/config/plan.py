"""From the command line to a recipe, a folder, and a division of the machine. Nothing is written or started."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tomlkit

from harness_rl.common.errors import HarnessRLError, InputError
from harness_rl.common.settings import parse_assignment
from harness_rl.common.terminal import say
from harness_rl.rollout import PolicySettings
from harness_rl.rollout.harnesses.registry import harness_class
from harness_rl.rollout.records import RunRecord, is_run
from harness_rl.rollout.serving import gpu_memory, resolve_engine
from harness_rl.rollout.serving.engines import gpus_have_bfloat16
from harness_rl.trainer.config.loader import as_first_released, inherited_keys, load_recipe
from harness_rl.trainer.config.model_choice import as_before, decided, model_folder, undecided
from harness_rl.trainer.config.recipe import Recipe

DEFAULT_RECIPES = {"lfm": 39, "lfm-small": 22, "starter-gpu": 7.5}
"""The GiB, on one card or each of two, from which each is the default. Their memory plans fit into these."""

# What a continued run may change. The rest would make it another experiment, or be undone by the checkpoint.
_CHANGEABLE = frozenset(
    {"name", "steps", "minutes", "save_steps", "keep_checkpoints", "keep_episodes_gb", "stall_minutes", "report_to"}
    | {"in_flight", "retries", "server", "sandbox_options", "sync", "hub_repo", "hub_private", "published_pass_rate"}
    | {"sync_timeout", "sync_tolerance", "rounding", "ray", "save_minutes", "validate_steps", "on_collapse"}
    | {"learning_rate", "max_grad_norm", "row_tokens", "replay_experts"}
)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    folder: Path
    earlier: RunRecord | None
    """The record of the run that is being continued."""
    sync: Literal["adapter", "merged"]
    server_gpus: list[int] | None = None
    """Those that the server has to itself."""
    gpus: Sequence[float] = ()
    """The GiB of each GPU of the machine."""
    fetch_from: str | None = None
    """The Hub repository that holds the run, until it is in `folder`."""
    unread: HarnessRLError | None = None
    """Why the model's files could not be read, so that the settings which follow from it are still open."""

    @property
    def serves_on_gpu(self) -> bool:
        return bool(self.gpus) and self.recipe.server.url is None and self.recipe.engine != "cpu"

    @property
    def policy(self) -> PolicySettings:
        """A continued run's own, which names the revision that it began with."""
        return self.earlier.policy if self.earlier else self.recipe.policy


def make_plan(source: str | None, overrides: Sequence[str], out: Path | None, earlier: RunRecord | None = None) -> Plan:
    """`earlier` is the record of the run to continue. By default it is the one in `out`, if there is one."""
    if out and is_run(out):
        earlier = earlier or RunRecord.read(out)
    elif out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {out} exists and is not a run; name a new or empty folder")
    named = source or (earlier.recipe if earlier else _default_recipe(overrides))
    recipe, unread = load_recipe(named, overrides), None
    recipe.reward_function()
    for settings in recipe.episodes:
        harness_class(settings.harness)
    open_keys = undecided(recipe, inherited_keys(named, overrides))
    if earlier:
        earlier = _with_folders_of(recipe, earlier)
        before, meanings = load_recipe(earlier.recipe), [recipe, *as_first_released(named, overrides)]
        recipe = same_experiment(before, [as_before(each, open_keys, before) for each in meanings])
    elif open_keys:
        try:
            model_folder(recipe, open_keys)
        except HarnessRLError as error:  # The checks raise it, after the cheaper ones.
            unread = error
        else:
            recipe = decided(recipe, open_keys)
    gpus = gpu_memory()
    return Plan(recipe, out or _new_folder(recipe.name), earlier, *divide_machine(recipe, gpus), gpus, unread=unread)


def describe(plan: Plan, memory: Iterable[str] = ()) -> str:
    """The resolved recipe, as a file that `--recipe` takes, under the lines of its memory plan."""
    notes = [f"folder: {plan.folder}", f"engine: {resolve_engine(plan.recipe.policy)}, with {plan.sync} sync", *memory]
    return "".join(f"# {note}\n" for note in notes) + as_toml(plan.recipe)


def as_toml(recipe: Recipe) -> str:
    return tomlkit.dumps(_without_nulls(recipe.model_dump(mode="json")))


def _default_recipe(overrides: Sequence[str]) -> str:
    gpus = gpu_memory()
    if not gpus:
        name, why = "starter-short", "there is no NVIDIA GPU"
    elif {"engine": "cpu"} in (parse_assignment(override, Recipe) for override in overrides):
        name, why = "starter-short", "engine is cpu"
    elif not gpus_have_bfloat16():
        name, why = "starter-short", "vLLM needs an Ampere GPU or a newer one"
    else:
        name = next((name for name, gib in DEFAULT_RECIPES.items() if min(gpus[:2]) >= gib), "starter-short")
        why = f"it is the largest that fits {len(gpus)} GPU(s) of {min(gpus[:2]):.0f} GiB"
    say(f"Recipe {name}, since {why}. Choose another with --recipe.")
    return name


def _new_folder(name: str) -> Path:
    stem = f"{Path(name).name}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path("runs", stem + (f"-{number}" if number > 1 else "")) for number in range(1, 1000))
    return next(folder for folder in candidates if not folder.exists())


def _with_folders_of(recipe: Recipe, earlier: RunRecord) -> RunRecord:
    """A run's model and tasks may be named by other folders, since their digests are checked before it goes on."""
    moved = earlier.model_copy(deep=True)
    if moved.weights and Path(recipe.model).is_absolute():
        moved.recipe["model"] = recipe.model
        moved.policy = moved.policy.model_copy(update={"model": recipe.model})
    for split, source in recipe.tasks.model_dump().items():
        if split in moved.tasks and isinstance(source, str) and Path(source).is_absolute():
            moved.recipe.get("tasks", {})[split] = moved.tasks[split].source = source
    return moved


def same_experiment(before: Recipe, meanings: Sequence[Recipe]) -> Recipe:
    """Of what a command means now and once meant, the first that can continue a run of `before`."""
    for recipe in meanings:
        if not _changes(before, recipe):
            return recipe
    changed = "; ".join(_changes(before, meanings[0]))
    raise InputError(f"this run cannot go on with other settings ({changed}); use a new --out")


def _changes(before: Recipe, now: Recipe) -> list[str]:
    old, new = (recipe.model_dump() | {"network": recipe.network.mode} for recipe in (before, now))
    keys = (key for key in new if key not in _CHANGEABLE and old[key] != new[key])
    return [f"{key} was {old[key]!r}, now {new[key]!r}" for key in keys]


def divide_machine(recipe: Recipe, gpu_gib: Sequence[float]) -> tuple[Literal["adapter", "merged"], list[int] | None]:
    """The sync, and the server's own GPUs. The trainer takes the first GPUs, or shares one."""
    training, shared, visible = recipe.trainer_gpus, recipe.server.tensor_parallel, len(gpu_gib)
    ours = recipe.server.url is None and (recipe.engine == "vllm" or (recipe.engine == "auto" and visible > 0))
    gpus = visible if ours else 0
    needed = training + shared if ours and training * shared > 1 else training
    if 0 < visible < needed:
        raise InputError(f"trainer_gpus and server.tensor_parallel need {needed} GPUs, and {visible} are visible")
    if shared > 1 and not ours:
        raise InputError("server.tensor_parallel is for a vLLM server that we start; leave it at 1")
    if recipe.server.memory_share and not ours:
        raise InputError("server.memory_share is for a vLLM server that we start; leave it out")
    sync = recipe.sync
    if sync == "auto":
        sync = "merged" if gpus > 1 or recipe.lora is None else "adapter"
    if gpus > 1:
        copies = (gpus - training) // shared if sync == "merged" else 1  # a loaded adapter would reach only one
        return sync, list(range(training, training + copies * shared))
    return sync, None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items()}
    return "none" if value is None else value
