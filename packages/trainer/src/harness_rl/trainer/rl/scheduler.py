"""Decides what is played and what a step is. It only keeps the books, and waits for nothing.

The episodes' thread calls `start_episode` and `end_episode`, and the trainer's thread the rest.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from harness_rl.common.errors import HarnessRLError
from harness_rl.rollout import Episode
from harness_rl.rollout.episode import Dropped
from harness_rl.trainer.config.recipe import Recipe
from harness_rl.trainer.rl.groups import Group, Sample, samples_of
from harness_rl.trainer.rl.metrics import EpisodeMetrics
from harness_rl.trainer.rl.rows import divide, fewest_that_fill
from harness_rl.trainer.rl.task_sampler import TaskSampler
from harness_rl.trainer.run.position import Position


@dataclass(frozen=True)
class Work:
    """A step, as the ranks get it."""

    shares: list[list[Sample]]
    """What each rank computes."""
    tokens: int
    """In the loss, over all ranks."""
    version: int
    """Of the present weights."""


class Scheduler:
    """Every group is trained on whole in one step, or dropped whole, or left to be played again after a resume.

    `keep` is given each episode once, when its fate is known.
    """

    def __init__(self, recipe: Recipe, tasks: TaskSampler, position: Position, keep: Callable[[Episode], None]) -> None:
        self.metrics = EpisodeMetrics(recipe.group_size)
        self.policy: tuple[str, int] = ("", 0)
        """The name and the version under which the server has the trainer's weights. Versions begin at 1."""
        self._recipe, self._tasks, self._keep = recipe, tasks, keep
        self._lock = threading.Lock()
        self._position, self._next = position, position.next
        self._done = set(position.done)
        self._playing: list[Group] = []
        self._ready: list[Group] = []
        self._next_step: list[Group] = []
        """The first of the ready groups, once they are enough for a step."""
        self._training: list[Group] = []
        self._fresh: Episode | None = None
        """One with tokens from the present weights."""
        self._wants_fresh = False
        self._useless_in_a_row = 0

    def start_episode(self) -> Group | None:
        """The group that the next episode belongs to, or None while more would only go stale."""
        with self._lock:
            if not self._playing or self._playing[-1].started == self._recipe.group_size:
                if self.ahead:
                    return None
                self._playing.append(self._new_group())
            self._playing[-1].started += 1
            self.metrics.status.in_flight += 1
            return self._playing[-1]

    @property
    def ahead(self) -> bool:
        """Whether new groups are held back. They are only when the trainer has its next step already."""
        if self._wants_fresh and not self._playing:
            return False
        if self._recipe.max_staleness == 0:  # whatever the step in hand does not need is stale after it
            enough = len(self._ready) + len(self._playing) >= (self._recipe.groups_per_step or float("inf"))
            return bool(self._training or self._next_step) or enough
        return bool(self._next_step)

    def policy_after(self, last: tuple[str, int] | None) -> tuple[str, int]:
        """For an episode's next call. It keeps a recent adapter, since a new one must read the whole prompt again.

        Half of `max_staleness` leaves the call time to end before the server drops that adapter.
        """
        name, version = newest = self.policy
        if last is None or last[0] == name or self._wants_fresh:  # merged weights have one name, and no older version
            return newest
        return last if version - last[1] <= self._recipe.max_staleness // 2 else newest

    def end_episode(self, group: Group, episode: Episode) -> None:
        with self._lock:
            episode.group, episode.task_set = group.draw.position, group.draw.task_set
            group.episodes.append(episode)
            self.metrics.add_episode(episode)
            self.metrics.status.in_flight -= 1
            turns = [] if episode.failure else episode.turns
            if any(turn.policy_version == self.policy[1] and any(turn.loss_mask) for turn in turns):
                self._fresh, self._wants_fresh = episode, False
            if len(group.episodes) == self._recipe.group_size:
                self._end_group(group)

    def take(self, with_fresh: bool = False) -> Work | None:
        """The next step, if there are enough whole groups. They are within `max_staleness` of the present weights.

        `with_fresh` gives every rank tokens from the present weights too, outside the loss if need be.
        """
        with self._lock:
            self._wants_fresh = with_fresh and self._fresh is None
            if not self._next_step or self._wants_fresh:
                return None
            groups = self._training = self._next_step
            self._ready = self._ready[len(groups) :]
            self._sort_out()
            samples = [sample for group in groups for sample in group.samples]
            shares = divide(samples, self._recipe.trainer_gpus)
            if with_fresh and self._fresh:
                for share in shares:
                    if not any(map(self._is_fresh, share)):
                        share.append(next(filter(self._is_fresh, samples_of(self._fresh, None))))
            return Work(shares, sum(int(sample.trained.sum()) for sample in samples), self.policy[1])

    def trained(self, number: int) -> dict[str, float]:
        """The step that was taken last is in the weights, as step `number`. Gives its metrics."""
        with self._lock:
            groups, self._training = self._training, []
            for group in groups:
                for episode in group.episodes:
                    ours = [sample for sample in group.samples if sample.episode == episode.id]
                    episode.step = number if ours else None
                    episode.trained_tokens = sum(int(sample.trained.sum()) for sample in ours)
                self._settle(group)
            return self.metrics.end_step(groups, self.policy[1])

    def publish(self, model: str, version: int) -> None:
        with self._lock:
            self.policy, self._fresh = (model, version), None
            self._sort_out()

    def position(self) -> Position:
        """For a checkpoint. Groups that are playing, waiting or in a step under way are not in it."""
        with self._lock:
            self._position = self._position.after(self._done, dict(self._tasks.counts))
            self._done = set(self._position.done)
            return self._position

    def close(self) -> None:
        with self._lock:
            for group in (*self._training, *self._ready, *self._playing):
                self._store(group, "unused")
            self._training, self._ready, self._playing, self._next_step = [], [], [], []

    def _new_group(self) -> Group:
        while True:
            position, self._next = self._next, self._next + 1
            if position in self._done or position < self._position.next:
                continue
            if draw := self._tasks.draw(position, surely=self._recipe.distils(self.policy[1])):
                return Group(draw)
            self._done.add(position)

    def _end_group(self, group: Group) -> None:
        self._playing.remove(group)
        group.judge(self._recipe, self._recipe.distils(self.policy[1]))
        self._tasks.record(group.draw, [episode.grade for episode in group.episodes if episode.grade is not None])
        self.metrics.add_group(group)
        self._useless_in_a_row = 0 if group.samples else self._useless_in_a_row + 1
        if group.samples:
            self._ready.append(group)
            self._sort_out()
            return
        self._settle(group)
        if self._useless_in_a_row >= max(len(self._tasks), 64):
            raise HarnessRLError(
                f"the last {self._useless_in_a_row} groups had nothing to train on, most recently for "
                f"{group.episodes[-1].dropped}; a group teaches only when its rewards differ"
            )

    def _sort_out(self) -> None:
        """Drop the ready groups that are too old, and see whether the oldest of the rest make a step."""
        recipe = self._recipe
        self._ready.sort(key=lambda group: group.version)
        while self._ready and self.policy[1] - self._ready[0].version > recipe.max_staleness:
            stale = self._ready.pop(0)
            self.metrics.tally.count("sample/dropped_stale_count", len(stale.samples))
            self._settle(stale, "stale")
        rows = recipe.rows_per_step * recipe.trainer_gpus
        count = recipe.groups_per_step or fewest_that_fill(self._ready, rows, recipe.tokens_per_row)
        self._next_step = self._ready[:count] if count and count <= len(self._ready) else []

    def _settle(self, group: Group, reason: Dropped | None = None) -> None:
        self._done.add(group.draw.position)
        self._store(group, reason)

    def _store(self, group: Group, reason: Dropped | None) -> None:
        for episode in group.episodes:
            episode.dropped = episode.dropped or ("failed" if episode.failure else reason)
            if episode.dropped:
                self.metrics.tally.count(f"dropped/{episode.dropped}_count")
            self._keep(episode)

    def _is_fresh(self, sample: Sample) -> bool:
        return bool((sample.versions[sample.trained] == self.policy[1]).any())
