"""Find a function from the text that a recipe holds."""

import difflib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness_rl.reward.rewards import (
    DiscountedEfficiency,
    HyperbolicEfficiency,
    LinearEfficiency,
    RewardFunction,
    correctness,
)

_BUILT_IN: dict[str, Any] = {
    "correctness": correctness,
    "correctness_plus_efficiency": LinearEfficiency,
    "discounted": DiscountedEfficiency,
    "fineenvs": HyperbolicEfficiency,
}


def reward_by_name(name: str, **options: Any) -> RewardFunction:
    """A built-in reward, or `module:function` from an installed module or one in the working directory.

    A class is built with `options`; a function gets them as keyword arguments. Any mistake is a `ValueError`.
    """
    return function_by_name("reward", name, options, _BUILT_IN, takes="episode")


def function_by_name(
    kind: str, name: str, options: Mapping[str, Any], built_in: Mapping[str, Any], *, takes: str
) -> Callable[[Any], Any]:
    """`reward_by_name` for any `kind` of function of one argument. `kind` and `takes` word the errors."""
    if ":" not in name and name not in built_in:
        close = difflib.get_close_matches(name, built_in, n=1)
        hint = f'; did you mean "{close[0]}"?' if close else "."
        raise ValueError(f'no {kind} is named "{name}"{hint} Use {", ".join(built_in)} or module:function')
    named, shape = f'{kind} "{name}"', f"A {kind} takes one {takes}"
    target = _import(name, named) if ":" in name else built_in[name]
    if not callable(target):
        raise ValueError(f"{named} is a {type(target).__name__}, not a function")
    if inspect.isclass(target):
        _require_fit(target, (), options, named, shape)
        try:
            target, options = target(**options), {}
        except ValueError as error:
            raise ValueError(f"{named}: {error}") from error
        if not callable(target):
            raise ValueError(f"{named} is a class with no __call__(self, {takes})")
    if inspect.iscoroutinefunction(target):
        raise ValueError(f"{named} is async; define it with plain `def`")
    _require_fit(target, (takes,), options, named, shape)
    return functools.partial(target, **options) if options else target


def _import(name: str, named: str) -> Any:
    module_name, _, attribute = name.partition(":")
    if module_name.endswith(".py") or not all(part.isidentifier() for part in f"{module_name}.{attribute}".split(".")):
        raise ValueError(f"{named} is not module:function; for score() in my_rewards.py write my_rewards:score")
    # An installed command, unlike `python`, does not look in the working directory.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise ValueError(f"{named}: importing {module_name} failed: {type(error).__name__}: {error}") from error
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ValueError(f'{named}: {module_name} defines no "{attribute}"') from None


def _require_fit(target: Any, arguments: tuple[str, ...], options: Mapping[str, Any], named: str, shape: str) -> None:
    signature = inspect.signature(target)
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[len(arguments) :]) or "none"
        raise ValueError(f"{named}: {error}. {shape}; the options are: {known}") from None
