"""From a name or a TOML file, and `--set` overrides, to a `Recipe`."""

import codecs
import difflib
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from harness_rl.sandbox_prep.errors import InputError
from harness_rl.trainer.recipe import Recipe

_BUNDLED = Path(__file__).with_name("recipes")
_PATH_KEYS = (
    *("model", "chat_template", "start_from", "warm_start.source"),
    *("tasks.train", "tasks.validation", "tasks.test"),
)

Values = dict[str, Any]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _BUNDLED.glob("*.toml"))


def load_recipe(source: str | Values, overrides: Sequence[str] = ()) -> Recipe:
    """`source` is a bundled recipe's name, a TOML file, or the values that a run stored."""
    values = _read(source, Path.cwd(), ()) if isinstance(source, str) else source
    for override in overrides:
        values = _merged(values, _anchored(_parse_override(override), Path.cwd()))
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def _read(source: str, folder: Path, seen: tuple[Path, ...]) -> Values:
    names = recipe_names()
    path = _BUNDLED / f"{source}.toml" if source in names else (folder / Path(source).expanduser()).resolve()
    if not path.is_file():
        hint = did_you_mean(source, names) or f"; the recipes are {', '.join(names)}"
        raise InputError(f'"{source}" is neither a recipe nor a file{hint}')
    if path in seen:
        raise InputError(f"{path} extends itself")
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Replacing keeps a comment typed in a legacy encoding from refusing the file; a value is checked below.
        values = tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace"))
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} cannot be read as TOML: {error}") from None
    if "\ufffd" in str(values):
        raise InputError(f"{path} is not UTF-8; save it as UTF-8")
    parent = values.pop("extends", None)
    inherited = _read(str(parent), path.parent, (*seen, path)) if parent else {}
    return _merged(inherited, {"name": path.stem} | _anchored(_with_nones(values), path.parent))


def _parse_override(text: str) -> Values:
    key, equals, raw = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f'--set takes key=value, such as learning_rate=1e-5, not "{text}"')
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except tomllib.TOMLDecodeError:
        value = raw
    if key in ("lora.targets", "report_to", "more_harnesses") and isinstance(value, str) and value != "all-linear":
        value = [item.strip(" '\"") for item in value.strip("[]").split(",") if item.strip()]
    if key in ("name", "model", "revision") and not isinstance(value, str):
        value = raw
    for part in reversed(key.split(".")):
        value = {part: value}
    return _with_nones(value)


def _with_nones(value: Any) -> Any:
    """TOML has no null, so the word "none" stands for it."""
    if isinstance(value, dict):
        return {key: _with_nones(item) for key, item in value.items()}
    return None if isinstance(value, str) and value.lower() == "none" else value


def _anchored(values: Values, folder: Path) -> Values:
    """Make paths absolute, so that a recipe means the same from any directory, and to the evaluator later."""
    for _, table, key in path_values(values):
        path = folder / Path(table[key]).expanduser()
        if path.is_file() if key == "chat_template" else path.exists():
            table[key] = str(path.resolve())
        elif "/" in (place := table[key].rpartition(":")[0]) and (folder / Path(place).expanduser()).is_dir():
            table[key] = str((folder / Path(place).expanduser()).resolve()) + table[key].removeprefix(place)
    return values


def path_values(values: Values) -> Iterator[tuple[str, Values, str]]:
    """Each set value that may be a path: its whole name, the table that holds it, and its key there."""
    for dotted in _PATH_KEYS:
        section, _, key = dotted.rpartition(".")
        table = values.get(section) if section else values
        if isinstance(table, dict) and isinstance(table.get(key), str) and table[key]:
            yield dotted, table, key


def _merged(base: Values, changes: Values) -> Values:
    both = {key for key, value in changes.items() if isinstance(value, dict) and isinstance(base.get(key), dict)}
    return base | changes | {key: _merged(base[key], changes[key]) for key in both}


def _keys(model: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(prefix + name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += _keys(kind, f"{prefix}{name}.")
    return keys


def _explain(error: Any) -> str:
    # For a key that takes several types, pydantic adds the one that it tried.
    key = ".".join(str(part) for part in error["loc"] if "[" not in str(part) and part != "constrained-int")
    if error["type"] == "extra_forbidden":
        return f"{key} is not a recipe key{did_you_mean(key, _keys(Recipe))}"
    if error["type"] == "missing":
        return f'{key} is missing; set it, or start the recipe with extends = "starter"'
    if not key:
        return str(error["msg"]).removeprefix("Value error, ")
    return f"{key}: {error['msg'].replace('Input should', 'it should')}, not {error['input']!r}"
