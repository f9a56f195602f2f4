"""The rollout process of a run: it chooses tasks, keeps episodes, and tells the trainer how it is doing.

TRL may kill this process at any moment, so whatever the trainer needs from it goes through files.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from harness_rl.rollout import Episode
from harness_rl.rollout.trl import ResilientHarnessRolloutLoop
from harness_rl.sandbox_prep.storage import write_json
from harness_rl.trainer.episode_store import EpisodeStore
from harness_rl.trainer.libraries import for_warnings
from harness_rl.trainer.position import Position
from harness_rl.trainer.recipe import Recipe
from harness_rl.trainer.task_sampler import TaskSampler

STATUS_FILE = "status.json"
PASS_COUNTS_FILE = "pass-counts.json"


class Status(BaseModel):
    in_flight: int = 0
    episodes: int = 0
    recent: tuple[float, float, float] | None = None
    """The mean reward, pass rate and tool calls of the last eight groups."""
    failed: int = 0
    last_failure: str | None = None
    groups_without_contrast: int = 0
    """In a row."""
    blocked_by: str | None = "starting"


@dataclass(frozen=True)
class LoopContext:
    recipe: Recipe
    folder: Path
    scratch: Path
    position: Position
    families: dict[str, str]
    """For each task, a name that it shares with tasks likely to be as hard."""


class TrainingLoop(ResilientHarnessRolloutLoop):
    def __init__(self, *, context: LoopContext, **options: Any) -> None:
        logging.basicConfig(handlers=[for_warnings(logging.StreamHandler())], force=True)
        super().__init__(**options | {"dataset_start_index": context.position.next})
        recipe = context.recipe
        self.scale_advantages, self.train_on = recipe.scale_advantages, recipe.train_on
        self._context, self._status = context, Status()
        self.consumed = set(context.position.done)
        self._sampler = TaskSampler(context.families, recipe.group_size, recipe.seed, context.position.pass_counts)
        self._store = EpisodeStore(context.folder / "episodes", recipe.keep_episodes_gb * 1e9)
        self._chances: dict[int, float] = {}
        self._recent: deque[tuple[float, bool, int]] = deque(maxlen=8 * recipe.group_size)
        self._last_epoch_played = -1

    async def setup(self) -> None:
        self._reporting = asyncio.create_task(self._report())

    async def close(self) -> None:
        self._reporting.cancel()
        await super().close()
        self._store.close()

    def filter_prompt(self, row_index: int, row: dict[str, Any], epoch: int) -> bool:
        position, task = epoch * len(self.dataset) + row_index, row["prompt"][-1]["task"]
        # TRL takes a pass over the tasks in which none is played for a mistake.
        needed = row_index == len(self.dataset) - 1 and self._last_epoch_played < epoch
        certain = needed or self._context.recipe.task_sampling == "uniform"
        if not (certain or self._sampler.takes(task, position)):
            return False
        self._chances[position] = 1.0 if certain else self._sampler.chance(task)
        self._last_epoch_played = epoch
        return True

    def on_episode(self, episode: Episode) -> None:
        super().on_episode(episode)
        self._store.add(episode)
        self._status.episodes += 1
        if episode.failure:
            self._status.failed += 1
            self._status.last_failure = f"{episode.failure.cause}: {episode.failure.detail}"

    def on_group(self, position: int, graded: list[Episode], weight: float = 1.0) -> None:
        # A task played one time in ten stands for ten, so that curves do not move with the mix of tasks.
        super().on_group(position, graded, weight / self._chances.pop(position))
        if not graded:
            return
        passes = sum((episode.grade or 0) >= 1 for episode in graded)
        self._sampler.record(graded[0].task, passes, len(graded) - passes)
        self.average("groups/with_contrast", 0 < passes < len(graded))
        with suppress(OSError):
            write_json(self._context.scratch / PASS_COUNTS_FILE, self._sampler.counts)
        self._recent.extend((e.reward or 0, (e.grade or 0) >= 1, e.tool_call_count) for e in graded)
        self._status.recent = tuple(np.mean(self._recent, axis=0).tolist())

    def compute_advantages(self, group: Any) -> np.ndarray:
        advantages = super().compute_advantages(group)
        self._status.groups_without_contrast = 0 if advantages.any() else self._status.groups_without_contrast + 1
        self._write_status()
        return advantages

    async def _report(self) -> None:
        while True:
            self._write_status()
            await asyncio.sleep(0.5)

    def _write_status(self) -> None:
        path = self._context.scratch / STATUS_FILE
        self._status.in_flight, self._status.blocked_by = self.in_flight, self.blocked_by
        with suppress(OSError):  # not worth a flush to disk twice a second
            path.with_suffix(".new").write_text(self._status.model_dump_json())
            path.with_suffix(".new").replace(path)
