"""How long a job's work takes, and who pays for it. docs/gpu.md gives the assumptions."""

import math
import re
from dataclasses import dataclass

from harness_rl.common.errors import InputError
from harness_rl.trainer.config.recipe import Recipe

EPISODE_SECONDS = 150
PLAYED_FOR_EACH_TRAINED = 2
"""About half of the groups have no contrast, and are dropped."""
START_SECONDS = 30 * 60
END_SECONDS = 15 * 60
"""For the last checkpoint and its upload."""

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@dataclass(frozen=True)
class Workload:
    sandboxes: int
    episodes: int
    """In all; for the watcher, for each checkpoint."""

    @classmethod
    def of_training(cls, recipe: Recipe, sandboxes: int) -> "Workload":
        episodes = recipe.steps * recipe.episodes_per_step * PLAYED_FOR_EACH_TRAINED
        if recipe.minutes:
            episodes = min(episodes, math.ceil(recipe.minutes * 60 / EPISODE_SECONDS) * sandboxes)
        return cls(sandboxes, episodes)

    @property
    def seconds(self) -> int:
        """From the job's start to its end."""
        return START_SECONDS + math.ceil(self.episodes / self.sandboxes) * EPISODE_SECONDS + END_SECONDS

    def bill(self, kind: str, flavor: str, limit: int, namespace: str | None) -> dict[str, str]:
        time = f"At most {limit / 3600:.3g} h"
        if kind != "watch":
            time += f"; all of the work should take about {self.seconds / 3600:.3g} h"
        if kind != "watch" and limit < self.seconds:
            time += ", so launch it again to go on" if kind == "train" else ", and a cut-off evaluation is lost"
        payer = f"you, not by {namespace}" if namespace else "you"
        each = "for each checkpoint" if kind == "watch" else "in all"
        return {
            "billed_machine": f"{flavor}, paid by {namespace or 'you'}. {time}.",
            "billed_sandboxes": (
                f"{self.sandboxes} at once, paid by {payer}; about {self.episodes:,} episodes {each}. An episode "
                "starts one, and another if its verifier is separate."
            ),
        }


def seconds_of(timeout: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", timeout)
    if not match or (seconds := round(float(match[1]) * _UNITS[match[2]])) < 1:
        raise InputError(f"--timeout takes a time such as 90m, 6h or 3d, not {timeout!r}")
    return seconds
