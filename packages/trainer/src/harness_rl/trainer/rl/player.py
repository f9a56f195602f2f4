"""A thread that hands the scheduler's episodes to the runner and scores them, while the trainer computes."""

import asyncio
import itertools
import logging
import random
import sys
import threading
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Self

from harness_rl.common.errors import HarnessRLError
from harness_rl.reward import total_and_parts
from harness_rl.rollout import Episode, EpisodeRunner, Failure, default_concurrency
from harness_rl.rollout.failures import FailureWatch
from harness_rl.sandbox_prep import Task
from harness_rl.trainer.config.recipe import Recipe
from harness_rl.trainer.looping import charge_for_looping
from harness_rl.trainer.rl.groups import Group
from harness_rl.trainer.rl.scheduler import Scheduler
from harness_rl.trainer.rl.supervisor import Supervisor

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_CLOSE_SECONDS = 60
_SLOW_REWARD_SECONDS = 5
_REWARD_SECONDS = 300


class Player:
    """Keeps `in_flight` episodes going while the block lasts. What it cannot mend, it hands to the supervisor."""

    def __init__(self, recipe: Recipe, runner: EpisodeRunner, scheduler: Scheduler, supervisor: Supervisor) -> None:
        self._runner, self._scheduler, self._supervisor = runner, scheduler, supervisor
        self._in_flight = episodes_in_flight(recipe)
        self._harnesses = [settings.harness for settings in recipe.episodes]
        self._reward, self._loop_cost, self._failures = recipe.reward_function(), recipe.loop_cost, FailureWatch()
        self._aside: deque[tuple[Task, SimpleQueue[Episode]]] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._play_all()), name="episodes", daemon=True)

    def __enter__(self) -> Self:
        # Each tensor operation gives up the interpreter, and could wait 5 ms to have it back from this thread.
        self._switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(2e-4)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)
        self._scheduler.close()
        sys.setswitchinterval(self._switch_interval)

    def play_aside(self, tasks: Iterable[Task]) -> SimpleQueue[Episode]:
        """Play each task once, ahead of any further training episode. These get no reward and join no group."""
        ended: SimpleQueue[Episode] = SimpleQueue()
        self._aside.extend([(task, ended) for task in tasks])
        return ended

    async def _play_all(self) -> None:
        playing: set[asyncio.Task[None]] = set()
        try:
            async with self._runner:
                try:
                    await self._keep_playing(playing)
                finally:
                    for task in playing:
                        task.cancel()
                    await asyncio.gather(*playing, return_exceptions=True)
        except Exception as error:
            self._supervisor.stop(error)

    async def _keep_playing(self, playing: set[asyncio.Task[None]]) -> None:
        while not self._closing.is_set() and not self._supervisor.stopping:
            for task in [task for task in playing if task.done()]:
                playing.remove(task)
                if error := task.exception():
                    self._supervisor.stop(error)  # now, and not after the sandboxes have been cleared away
                    return
            serving = self._scheduler.policy[1] > 0
            while serving and len(playing) < self._in_flight and self._aside:
                playing.add(asyncio.create_task(self._play_aside(*self._aside.popleft())))
            while serving and len(playing) < self._in_flight and (group := self._scheduler.start_episode()):
                playing.add(asyncio.create_task(self._play(group)))
            await asyncio.sleep(_POLL_SECONDS)

    async def _play(self, group: Group) -> None:
        # Not in turn, which would tie each task to one harness wherever their number divides the set.
        if episode := await self._run(group.draw.task, random.Random(group.draw.position).choice(self._harnesses)):
            if episode.grade is not None:
                await self._score(episode)
            self._scheduler.end_episode(group, episode)

    async def _play_aside(self, task: Task, ended: SimpleQueue[Episode]) -> None:
        if episode := await self._run(task, self._harnesses[0]):
            ended.put(episode)

    async def _run(self, task: Task, harness: str) -> Episode | None:
        try:
            episode = await self._runner.run(task, self._policy(), harness)
        except HarnessRLError:
            raise
        except Exception as error:
            logger.exception("an episode of %s was lost", task.name)
            failure = Failure(cause="harness", detail=repr(error))
            episode = Episode(id=uuid.uuid4().hex[:16], task=task.name, harness=harness, failure=failure)
        if self._supervisor.stopping:  # the signal may have reached its sandbox too
            return None
        self._failures.record(episode.failure)
        self._failures.check()
        return episode

    def _policy(self) -> Callable[[], Awaitable[tuple[str, int]]]:
        """What one episode asks before each call of the model."""
        last: tuple[str, int] | None = None

        async def policy() -> tuple[str, int]:
            nonlocal last
            while self._supervisor.restarting:  # the server must serve nobody until it has the weights again
                await asyncio.sleep(_POLL_SECONDS)
            last = self._scheduler.policy_after(last)
            return last

        return policy

    async def _score(self, episode: Episode) -> None:
        scoring = asyncio.wrap_future(_on_a_thread(self._reward, episode))
        slow = self._scheduler.metrics.status.slow_rewards
        # Counted in waits and not by the clock, so that a pause of the machine is not held against the function.
        for seconds in itertools.count(1):
            if (await asyncio.wait([scoring], timeout=1))[0]:
                break
            if seconds >= _SLOW_REWARD_SECONDS:
                slow[episode.id] = episode.task
            if seconds >= _REWARD_SECONDS:
                raise HarnessRLError(f"the reward function has not returned in {seconds} s on task {episode.task}")
        slow.pop(episode.id, None)
        try:
            episode.reward, episode.reward_parts = total_and_parts(scoring.result())
        except (Exception, SystemExit) as error:
            logger.exception("the reward function failed")
            raise HarnessRLError(f"the reward function failed on task {episode.task}: {error!r}") from None
        charge_for_looping(episode, self._loop_cost)


def episodes_in_flight(recipe: Recipe) -> int:
    return recipe.in_flight or min(map(default_concurrency, recipe.episodes))


def _on_a_thread(function: Callable[[Episode], Any], episode: Episode) -> Future[Any]:
    """A daemon, since a pool's thread that never returns would keep the process from ending."""
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def call() -> None:
        try:
            result.set_result(function(episode))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=call, name="reward", daemon=True).start()
    return result
