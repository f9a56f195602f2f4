"""The launcher's side of a cluster: a worker on every node, each episode to the least busy, and its model calls."""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from harness_rl.rollout.cluster.nodes import joined, living_nodes
from harness_rl.rollout.cluster.worker import Worker, pack
from harness_rl.rollout.episode import Episode, Failure
from harness_rl.rollout.sender import Send
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.sandbox_prep.errors import HarnessRLError
from harness_rl.sandbox_prep.task import Task

logger = logging.getLogger(__name__)

_CORES_PER_WORKER = 4
"""A worker is one Python thread, which does up to a third of an episode's work."""
_LOOK_EVERY_S = 5.0
_RETRY_START_S = 60.0
_TASKS_KEPT = 64


@dataclass(eq=False)
class _Member:
    actor: Any
    cores: float
    playing: int = 0


class Cluster:
    """Plays as a `Player` does. A node that dies costs its episodes a try, and one that joins is put to work."""

    def __init__(self, settings: Mapping[str, EpisodeSettings], tokens: bool, label: str, patience: float) -> None:
        self._arguments, self._patience = (dict(settings), tokens, label), patience
        self._address = str(next(iter(settings.values())).ray)
        self._ready: list[_Member] = []
        self._keepers: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._problems: dict[tuple[str, int], str] = {}

    async def __aenter__(self) -> Self:
        self._ray = await asyncio.to_thread(joined, self._address)
        self._packed = lru_cache(_TASKS_KEPT)(lambda task: self._ray.put(pack(task)))
        await self._look()
        self._looking = asyncio.create_task(self._keep_looking())
        try:
            while not self._ready:
                if self._keepers.keys() <= self._problems.keys():
                    raise HarnessRLError(f"ray: no node can play episodes: {self._why_none()}")
                await asyncio.sleep(0.1)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._looking, *self._keepers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def play(self, task: Task, harness: str, send: Send) -> Episode:
        deadline = time.monotonic() + self._patience
        while not self._ready and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        if not self._ready:
            return _lost(task, harness, f"no node of the cluster can play episodes: {self._why_none()}")
        member = min(self._ready, key=lambda member: (member.playing + 1) / member.cores)
        member.playing += 1
        try:
            return await self._play_on(member.actor, task, harness, send)
        except (self._ray.exceptions.RayError, OSError) as error:
            if isinstance(error, self._ray.exceptions.RayActorError) and member in self._ready:
                self._ready.remove(member)
            return _lost(task, harness, f"a node of the cluster lost the episode: {_last_line(error)}")
        finally:
            member.playing -= 1

    async def _play_on(self, actor: Any, task: Task, harness: str, send: Send) -> Episode:
        async def reply(number: int, body: dict[str, Any]) -> None:
            actor.answer.remote(number, await send(body))

        events = actor.play.remote(task, await asyncio.to_thread(self._packed, task), harness)
        replies = []
        try:
            async for reference in events:
                if isinstance(event := await reference, Episode):
                    return event
                replies.append(asyncio.create_task(reply(*event)))
        except asyncio.CancelledError:
            self._ray.cancel(events)
            raise
        finally:
            for unfinished in replies:
                unfinished.cancel()
        return _lost(task, harness, "a node of the cluster gave no episode")

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            with suppress(self._ray.exceptions.RayError):  # the head may come back
                await self._look()

    async def _look(self) -> None:
        wanted: dict[tuple[str, int], float] = {}
        for node in await asyncio.to_thread(living_nodes, self._address):
            workers = math.ceil(node.cores / _CORES_PER_WORKER)
            wanted |= {(node.id, index): node.cores / workers for index in range(workers)}
        for place in self._keepers.keys() - wanted.keys():
            self._keepers.pop(place).cancel()
        for place in wanted.keys() - self._keepers.keys():
            self._keepers[place] = asyncio.create_task(self._keep(place, wanted[place]))

    async def _keep(self, place: tuple[str, int], cores: float) -> None:
        """One worker, started again whenever it is lost, for as long as its node lives."""
        there = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(place[0], soft=False)
        # It reserves no CPU, so that a trainer and an evaluator can share a cluster.
        actors = self._ray.remote(num_cpus=0, scheduling_strategy=there)(Worker)
        while True:
            member = _Member(actors.remote(), cores)
            try:
                await member.actor.start.remote(*self._arguments)
                self._problems.pop(place, None)
                self._ready.append(member)
                while member in self._ready:
                    await asyncio.sleep(1)
            except self._ray.exceptions.RayError as error:
                self._problems[place] = _last_line(error)
                logger.warning("node %s cannot play episodes: %s", place[0][:8], self._problems[place])
                await asyncio.sleep(_RETRY_START_S)
            finally:
                if member in self._ready:
                    self._ready.remove(member)
                    with suppress(self._ray.exceptions.RayError, TimeoutError):
                        await asyncio.wait_for(member.actor.close.remote(), 10)
                self._ray.kill(member.actor)

    def _why_none(self) -> str:
        return next(iter(self._problems.values()), "none that is alive has a CPU")


def _lost(task: Task, harness: str, detail: str) -> Episode:
    failure = Failure(cause="sandbox", detail=detail)
    return Episode(id=uuid.uuid4().hex[:16], task=task.name, metadata=task.metadata, harness=harness, failure=failure)


def _last_line(error: Exception) -> str:
    return str(getattr(error, "cause", None) or error).strip().rpartition("\n")[2][:400] or type(error).__name__
