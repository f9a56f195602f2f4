"""The Ray actor that plays episodes on a node. It asks the launcher for each reply, so no server faces the network."""

import asyncio
import io
import itertools
import tarfile
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness_rl.rollout.episode import Episode
from harness_rl.rollout.sender import Answer
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.rollout.startup import start_quickly
from harness_rl.sandbox_prep.local.scratch import Scratch
from harness_rl.sandbox_prep.task import Task

Call = tuple[int, dict[str, Any]]


def pack(task: Task) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.add(task.path.resolve(), task.path.name)
    return buffer.getvalue()


class Worker:
    async def start(self, settings: Mapping[str, EpisodeSettings], tokens: bool, label: str) -> None:
        start_quickly()
        from harness_rl.rollout.player import Player

        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Answer]] = {}
        self._playing: set[asyncio.Task[Episode]] = set()
        here = {name: each.model_copy(update={"ray": None}) for name, each in settings.items()}
        self._player = await Player(here, tokens, label).__aenter__()

    async def close(self) -> None:
        for playing in self._playing:
            if not playing.cancelling():  # a second cancellation would interrupt its clean-up
                playing.cancel()
        await asyncio.gather(*self._playing, return_exceptions=True)
        await self._player.__aexit__()

    async def play(self, task: Task, packed: bytes, harness: str) -> AsyncIterator[Call | Episode]:
        """Yields each call of the model, to be given to `answer`, and last the episode."""
        calls: asyncio.Queue[Call | None] = asyncio.Queue()
        playing = asyncio.create_task(self._play(task, packed, harness, calls))
        self._playing.add(playing)
        playing.add_done_callback(self._playing.discard)
        playing.add_done_callback(lambda _: calls.put_nowait(None))
        try:
            while call := await calls.get():
                yield call
            yield playing.result()
        finally:
            if not playing.cancelling():
                playing.cancel()

    async def answer(self, number: int, answer: Answer) -> None:
        if (waiting := self._waiting.get(number)) and not waiting.done():
            waiting.set_result(answer)

    async def _play(self, task: Task, packed: bytes, harness: str, calls: asyncio.Queue[Call | None]) -> Episode:
        async def send(body: dict[str, Any]) -> Answer:
            number = next(self._numbers)
            self._waiting[number] = asyncio.get_running_loop().create_future()
            calls.put_nowait((number, body))
            try:
                return await self._waiting[number]
            finally:
                del self._waiting[number]

        scratch = Scratch()
        try:
            await asyncio.to_thread(_unpack, packed, scratch.path)
            return await self._player.play(replace(task, path=scratch.path / task.path.name), harness, send)
        finally:
            scratch.remove()


def _unpack(packed: bytes, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(folder, filter="tar")
