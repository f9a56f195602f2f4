"""`run.json`: what a training run leaves so that it can be evaluated without the trainer."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from harness_rl.common.errors import InputError
from harness_rl.common.formats import read_record
from harness_rl.common.storage import write_atomic
from harness_rl.rollout.records.identity import followed, model_digest
from harness_rl.rollout.records.paths import RunPaths
from harness_rl.rollout.records.validation import Collapse, Validation, best_step
from harness_rl.rollout.settings import EpisodeSettings, PolicySettings
from harness_rl.sandbox_prep import Task, TaskSet, load_tasks

RUN_FORMAT = 1
_HOLD_PATHS = frozenset({"model", "chat_template", "start_from", "warm_start", "teacher", "tasks", "source"})


def is_training(split: str) -> bool:
    return split.partition("/")[0] == "train"


def training_tasks(sets: Mapping[str, TaskSet]) -> tuple[Task, ...]:
    """Of all the sets of a mix, in turns, so that the first few stand for all."""
    lists = (found.tasks for split, found in sets.items() if is_training(split))
    return tuple(task for turn in zip_longest(*lists) for task in turn if task)


class TaskSetRecord(BaseModel):
    source: str
    """What `load_tasks` takes."""
    digest: str
    count: int
    revision: str | None = None
    """The commit of the Hub data set that the tasks came from."""

    def load(self, sandbox: str) -> TaskSet:
        """The same tasks again, in the form for `sandbox`."""
        tasks = load_tasks(self.source, sandbox=sandbox, revision=self.revision)
        if not tasks.has_digest(self.digest):
            raise InputError(
                f"{self.source} has changed since this run began (digest {self.digest[:12]} is now "
                f"{tasks.digest[:12]}). Restore it, start a new run, or evaluate a copy with `evaluator --tasks`"
            )
        return replace(tasks, digest=self.digest)


class RunRecord(BaseModel):
    format: int = RUN_FORMAT
    recipe: dict[str, Any]
    policy: PolicySettings
    episode: EpisodeSettings
    tasks: dict[str, TaskSetRecord]
    """By split: `train` (or `train/NAME` for each set of a mix), and `validation` and `test` if there are any."""
    weights: str | None = None
    """The digest of the base model, if it is a folder."""
    versions: dict[str, str] = Field(default_factory=dict)
    seconds: dict[str, float] = Field(default_factory=dict)
    finished: bool = False
    validations: list[Validation] = Field(default_factory=list)
    collapses: list[Collapse] = Field(default_factory=list)
    diverged: str | None = None
    """Why a step was refused, if numbers that were not finite ended the run's last start."""

    def best(self, saved: Collection[int]) -> int | None:
        """Of the steps that have a checkpoint, the one that did best in validation during training."""
        return best_step(self.validations, saved)

    def require_best(self, saved: Collection[int]) -> int:
        if (step := self.best(saved)) is None:
            raise InputError(
                "the run has no checkpoint `best`: validation during training chooses it, and has scored none. Train "
                "with --set validate_steps=N, or name a step"
            )
        return step

    def write(self, run: Path) -> None:
        write_atomic(RunPaths(run).record, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls, run: Path) -> "RunRecord":
        """With paths that have moved, as when a project's folder is renamed, followed to where they are now."""
        return cls.as_stored(run).seen_from(run)

    def seen_from(self, run: Path) -> "RunRecord":
        values = self.model_dump()
        for table in (values["recipe"], values["policy"], *values["tasks"].values()):
            table |= {key: followed(table[key], run) for key in table.keys() & _HOLD_PATHS}
        return self.model_validate(values)

    def require_base_model(self) -> None:
        """Refuse a folder that holds other weights than the run began with."""
        if self.weights and model_digest(self.policy.model) not in (None, self.weights):
            raise InputError(
                f"model: {self.policy.model} holds other weights than the run began with. Put them back, or say where "
                "they are with `trainer --resume RUN --set model=FOLDER`"
            )

    @classmethod
    def as_stored(cls, run: Path) -> "RunRecord":
        try:
            return read_record(cls, RunPaths(Path(run)).record, "run", RUN_FORMAT)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{run} is not a run: it has no run.json") from None
