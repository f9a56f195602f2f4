"""Rewards: what training sees, given an episode's grade and its tool calls."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

RewardFunction = Callable[[Any], float | Mapping[str, float] | None]
"""A mapping holds named parts, which are summed."""

_LARGEST_FACTOR = 1000


class Outcome(Protocol):
    """What the built-in rewards read. An `Episode` and TRL's rollout outcome both fit."""

    @property
    def env_reward(self) -> float | None: ...

    @property
    def tool_call_count(self) -> int: ...


def correctness(outcome: Outcome) -> float | None:
    """The grade itself. No grade, or one that is not finite, is `None` and never 0."""
    grade = outcome.env_reward
    return float(grade) if grade is not None and math.isfinite(grade) else None


@dataclass(frozen=True)
class LinearEfficiency:
    """A positive grade gains up to `weight`, falling in a straight line to nothing at `budget` tool calls."""

    weight: float = 0.1
    budget: float = 32

    def __post_init__(self) -> None:
        _require_number("weight", self.weight, may_be_zero=True)
        _require_number("budget", self.budget)

    def __call__(self, outcome: Outcome) -> float | None:
        grade = correctness(outcome)
        if grade is None or grade <= 0:
            return grade
        return grade + self.weight * max(0.0, (self.budget - outcome.tool_call_count) / self.budget)


@dataclass(frozen=True)
class HyperbolicEfficiency:
    """FineEnvs' reward: a positive grade grows by up to the share `weight`, and by half that at `scale` tool calls.

    An episode with no tool call gets no bonus, so a guess never beats work.
    """

    weight: float = 0.1
    scale: float = 15

    def __post_init__(self) -> None:
        _require_number("weight", self.weight, may_be_zero=True)
        _require_number("scale", self.scale)

    def __call__(self, outcome: Outcome) -> float | None:
        grade = correctness(outcome)
        if grade is None or grade <= 0 or outcome.tool_call_count == 0:
            return grade
        return grade * (1 + self.weight * self.scale / (self.scale + outcome.tool_call_count))


@dataclass(frozen=True)
class DiscountedEfficiency:
    """Each tool call multiplies a positive grade by `discount`, and an episode of `par` calls gets the grade itself.

    A bonus that is added pays a long right episode nearly as well as a short one, so a group with one wrong episode
    reinforces both. Here the long one can fall below the group's mean, and still beats being wrong.
    """

    discount: float = 0.5
    par: float = 3

    def __post_init__(self) -> None:
        _require_number("discount", self.discount)
        _require_number("par", self.par, may_be_zero=True)
        if self.discount > 1:
            raise ValueError(f"discount must be 1 or less, not {self.discount!r}, or calls would be paid for")
        if self.discount**self.par < 1 / _LARGEST_FACTOR:
            raise ValueError(
                f"with no call, an episode would get over {_LARGEST_FACTOR:,} times its grade; raise discount, or "
                "lower par"
            )

    def __call__(self, outcome: Outcome) -> float | None:
        grade = correctness(outcome)
        if grade is None or grade <= 0:
            return grade
        return grade * self.discount ** (outcome.tool_call_count - self.par)


def correctness_plus_efficiency(outcome: Outcome) -> float | None:
    """`LinearEfficiency` with its defaults: `grade + 0.1 * max(0, (32 - calls) / 32)` for a positive grade."""
    return LinearEfficiency()(outcome)


def total_and_parts(given: object) -> tuple[float | None, dict[str, float]]:
    """What a reward function gave, as one reward and its named parts. Anything unfit is a `ValueError`."""
    if given is None:
        return None, {}
    parts = dict(given) if isinstance(given, Mapping) else {}
    values = list(parts.values()) or [given]
    fit = all(isinstance(value, Real) for value in values) and all(isinstance(name, str) for name in parts)
    if not fit or not math.isfinite(total := sum(map(float, values))):
        raise ValueError(f"it gave {given!r}, and must give a finite number, a mapping of names to those, or None")
    return total, {name: float(value) for name, value in parts.items()}


def _require_number(name: str, value: object, *, may_be_zero: bool = False) -> None:
    in_range = isinstance(value, int | float) and 0 <= value < math.inf and (value > 0 or may_be_zero)
    if not in_range or isinstance(value, bool):
        raise ValueError(f"{name} must be a number {'of 0 or more' if may_be_zero else 'above 0'}, not {value!r}")
