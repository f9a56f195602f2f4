"""From a name or a TOML file, and `--set` overrides, to a `Recipe`."""

import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

from harness_rl.common.errors import InputError
from harness_rl.common.network import require_server_url
from harness_rl.common.settings import Values, did_you_mean, merged, parse_assignment, validated, with_nones
from harness_rl.common.storage import user_path
from harness_rl.common.text import read_text
from harness_rl.rollout.harnesses.registry import ignored_choice
from harness_rl.rollout.settings import as_record, is_record
from harness_rl.trainer.config.model_choice import FOLLOW_THE_MODEL
from harness_rl.trainer.config.recipe import Recipe

_BUNDLED = Path(__file__).with_name("recipes")
_PATH_KEYS = (
    *("model", "chat_template", "start_from", "teacher", "warm_start.source"),
    *("tasks.train", "tasks.validation", "tasks.test"),
)
_FORMAT_1: dict[str, Values] = {
    "lfm": {"reward_options": {}},
    "starter-long": {"learning_rate": 1e-4, "loss": "clipped", "loop_cost": 0, "groups_per_step": None}
    | {"row_tokens": 640, "warm_start": {}},
}
"""What the bundled recipes had in the first release, where that has changed."""


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _BUNDLED.glob("*.toml"))


def load_recipe(source: str | Values, overrides: Sequence[str] = ()) -> Recipe:
    """`source` is a bundled recipe's name, a TOML file, or the values that a run stored."""
    return _recipe(*_layers(source, overrides))


def as_first_released(source: str | Values, overrides: Sequence[str]) -> Iterator[Recipe]:
    """The recipe that this gave in the first release, if it was another, so that the same command continues a run."""
    layers, changes = _layers(source, overrides)
    changed = [layer for layer in layers if isinstance(layer, _Bundled) and layer["name"] in _FORMAT_1]
    for layer in changed:
        layer.update(_FORMAT_1[layer["name"]])
    if changed:
        with suppress(InputError):  # what extends it today need not fit what it was
            yield _recipe(layers, changes)


def _recipe(layers: list[Values], changes: list[Values]) -> Recipe:
    values = as_record(reduce(merged, _without_stale_options([*layers, *changes])))
    recipe = validated(Recipe, values, "recipe key", '; set it, or start the recipe with extends = "starter"')
    # A layer that chooses another harness inherits settings for the one before, and that is no mistake.
    chosen: Values = {}
    for layer in [*layers, reduce(merged, changes, {})]:
        chosen = {} if is_record(layer) else layer if "harness" in layer else chosen | layer
    if problem := ignored_choice(chosen, [recipe.harness, *recipe.more_harnesses]):
        raise InputError(problem)
    return recipe


def inherited_keys(source: str | Values, overrides: Sequence[str]) -> set[str]:
    """If the user names the model: the settings that depend on it, and that the user did not set."""
    layers, changes = _layers(source, overrides)
    bundled: Values = reduce(merged, (layer for layer in layers if isinstance(layer, _Bundled)), {})
    own: Values = reduce(merged, (layer for layer in [*layers, *changes] if not isinstance(layer, _Bundled)), {})
    if own.get("model", bundled.get("model")) == bundled.get("model"):
        return set()
    return set(FOLLOW_THE_MODEL) - own.keys() - {f"lora.{key}" for key in own.get("lora") or {}}


class _Bundled(dict[str, Any]):
    """The values of a recipe of ours."""


def _without_stale_options(layers: list[Values]) -> Iterator[Values]:
    """A bundled recipe's `reward_options` are for its own reward, and do not pass to one that replaces it."""
    default = Recipe.model_fields["reward"].default
    rewards = list(accumulate(layers, lambda before, layer: layer.get("reward", before), initial=default))[1:]
    for layer, reward in zip(layers, rewards, strict=True):
        stale = isinstance(layer, _Bundled) and reward != rewards[-1]
        yield {key: value for key, value in layer.items() if key != "reward_options"} if stale else layer


def _layers(source: str | Values, overrides: Sequence[str]) -> tuple[list[Values], list[Values]]:
    layers = _read(source, Path.cwd(), ()) if isinstance(source, str) else [as_record(source)]
    return layers, [_anchored(_storable(parse_assignment(override, Recipe)), Path.cwd()) for override in overrides]


def _read(source: str, folder: Path, seen: tuple[Path, ...]) -> list[Values]:
    """The values of each file, from the one that extends no other."""
    names = recipe_names()
    path = _BUNDLED / f"{source}.toml" if source in names else folder / user_path(source)
    if not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f'"{source}" is neither a recipe nor a file{did_you_mean(source, names, "the recipes are")}')
    if (path := path.resolve()) in seen:
        raise InputError(f"{path} extends itself")
    try:
        values = with_nones(tomllib.loads(read_text(path)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as TOML: {error}") from None
    parent = values.pop("extends", None)
    inherited = _read(str(parent), path.parent, (*seen, path)) if parent else []
    values = {"name": path.stem} | _anchored(_storable(values), path.parent)
    return [*inherited, _Bundled(values) if source in names else values]


def _storable(values: Values, prefix: str = "") -> Values:
    """Refuse a password in a URL. Only new values come through here, so that a run which stored one still opens."""
    for key, value in values.items():
        if isinstance(value, dict):
            _storable(value, f"{prefix}{key}.")
        elif value is not None and prefix + key in ("server.url", *["teacher"] * ("://" in str(value))):
            require_server_url(str(value), prefix + key)
        elif re.search(r"://[^/\s:@]*:[^/\s@]+@", str(value)):
            raise InputError(f"{prefix}{key} holds a password, and a recipe is stored with its run; use a variable")
    return values


def _anchored(values: Values, folder: Path) -> Values:
    """Make paths absolute, so that a recipe means the same from any directory, and to the evaluator later."""
    for _, table, key in path_values(values):
        path = folder / user_path(table[key])
        # Unlike Path's, these tests are false for a name that is too long.
        if (os.path.isfile if key == "chat_template" else os.path.exists)(path):
            table[key] = str(path.resolve())
        elif "/" in (place := table[key].rpartition(":")[0]) and os.path.isdir(folder / user_path(place)):  # noqa: PTH112
            table[key] = str((folder / user_path(place)).resolve()) + table[key].removeprefix(place)
    return values


def path_values(values: Values) -> Iterator[tuple[str, Values, str]]:
    """Each set value that may be a path: its whole name, the table that holds it, and its key there."""
    for dotted in _PATH_KEYS:
        section, _, key = dotted.rpartition(".")
        table = values.get(section) if section else values
        if dotted == "teacher" and (values.get(key) == "start" or "://" in str(values.get(key))):
            continue
        if isinstance(table, dict) and isinstance(table.get(key), str) and table[key]:
            yield dotted, table, key
        elif dotted == "tasks.train" and isinstance(table, dict) and isinstance(mix := table.get(key), dict):
            # In a mix the paths are keys, so each is lent out as a value, and taken back as the caller left it.
            lent = [{key: source} for source in mix]
            yield from ((dotted, holder, key) for holder in lent)
            table[key] = type(mix)(zip((holder[key] for holder in lent), mix.values(), strict=True))
