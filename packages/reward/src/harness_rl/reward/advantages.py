"""Advantages: how each episode compares with the others of its group."""

import math
import statistics
from collections.abc import Iterable
from typing import Literal


def group_advantages(rewards: Iterable[float | None], *, scale: bool | Literal["mean"] = False) -> list[float]:
    """Each reward minus the group's mean. `None`, or a value that is not finite, gets 0 and stays out of the mean.

    `scale=True` also divides by the sample standard deviation. It is off by default because, in a group where every
    episode is correct, it makes a tiny gap in the efficiency bonus weigh as much as right against wrong.

    `scale="mean"` divides by the mean size of the rewards instead. That leaves such a gap tiny, and makes a task that
    is seldom solved count as much as one that often is.
    """
    values = [float(reward) if reward is not None and math.isfinite(reward) else None for reward in rewards]
    scored = [value for value in values if value is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(values)
    mean = statistics.mean(scored)
    if scale == "mean":
        divisor = statistics.mean(map(abs, scored))
    else:  # The small term keeps a gap that is only rounding error from becoming an advantage of 1.
        divisor = statistics.stdev(scored) + 1e-8 if scale else 1.0
    return [0.0 if value is None else (value - mean) / divisor for value in values]
