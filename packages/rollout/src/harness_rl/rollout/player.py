"""One try at an episode on this machine: a key to the proxy, a harness, a Harbor trial, and what was captured."""

import asyncio
import shutil
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

import httpx
from harbor.models.trial.config import EnvironmentConfig

from harness_rl.rollout.capture import CorruptCaptureError, read_capture
from harness_rl.rollout.episode import Episode, Failure
from harness_rl.rollout.harnesses.base import Harness, ModelAccess
from harness_rl.rollout.harnesses.opencode import OpenCode
from harness_rl.rollout.harnesses.others import ClaudeCode, Codex, MiniSweAgent
from harness_rl.rollout.harnesses.resident import ResidentOpenCode, Residents
from harness_rl.rollout.harnesses.shell import Shell
from harness_rl.rollout.machine import harness_programs, prepare
from harness_rl.rollout.providers import provider_config, route_to_proxy
from harness_rl.rollout.proxy import Proxy
from harness_rl.rollout.sender import CONNECTIONS, Send
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.rollout.trial import run_trial
from harness_rl.sandbox_prep.local import IMPORT_PATH
from harness_rl.sandbox_prep.local.scratch import Scratch
from harness_rl.sandbox_prep.task import Task

_HARNESSES: dict[str, type[Harness]] = {
    "opencode": OpenCode,
    "shell": Shell,
    "mini-swe-agent": MiniSweAgent,
    "claude-code": ClaudeCode,
    "codex": Codex,
}
_HARNESS_MEMORY_MB = 1024
_PORT_IN_SANDBOX = 18421  # not one that a task's own server would pick


class Player:
    """`settings` are by harness, and differ in nothing else."""

    def __init__(self, settings: Mapping[str, EpisodeSettings], tokens: bool, label: str) -> None:
        self._settings, self._label = settings, label
        self._common = next(iter(settings.values()))
        self.proxy = Proxy(self._common, tokens=tokens)

    async def __aenter__(self) -> Self:
        for settings in self._settings.values():
            await asyncio.to_thread(prepare, settings)
        async with AsyncExitStack() as stack:
            scratch = Scratch()  # which the next player sweeps away if this one is killed
            stack.callback(scratch.remove)
            self._scratch, socket = scratch.path, scratch.path / "proxy"
            if self._common.sandbox == "local":
                await stack.enter_async_context(self.proxy.serving(socket))
                self._proxy_url = f"http://127.0.0.1:{_PORT_IN_SANDBOX}"
                self._sandboxes = {name: _local_sandbox(each, socket) for name, each in self._settings.items()}
            else:
                route = next(filter(None, map(route_to_proxy, self._settings.values())), None)
                port = await stack.enter_async_context(self.proxy.serving(socket, *(route[:2] if route else ())))
                self._proxy_url = route.url_at(port) if route else ""
                self._sandboxes = dict.fromkeys(self._settings, provider_config(self._common, self._label))
                # Some providers hold a thread for as long as an agent runs, and asyncio has at most 32.
                asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1024))
            self._residents = Residents(self._common.with_harness("opencode"), socket, _PORT_IN_SANDBOX)
            stack.push_async_callback(self._residents.close)
            transport = httpx.AsyncHTTPTransport(uds=str(socket), limits=CONNECTIONS)
            client = httpx.AsyncClient(base_url="http://proxy", transport=transport, timeout=None)
            self._proxy_client = await stack.enter_async_context(client)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def play(self, task: Task, harness: str, send: Send) -> Episode:
        settings, started, name = self._settings[harness], time.monotonic(), uuid.uuid4().hex[:16]
        async with AsyncExitStack() as stack:
            resident = await stack.enter_async_context(self._residents.one()) if settings.resident else None
            link = stack.enter_context(self.proxy.episode(send, resident.key if resident else None))
            stack.callback(shutil.rmtree, self._scratch / name, ignore_errors=True)
            access = ModelAccess(self._proxy_url, self._proxy_client, link)
            agent = ResidentOpenCode(resident, access) if resident else _HARNESSES[harness](settings, access)
            outcome = await run_trial(task, agent, link, self._sandboxes[harness], settings, self._scratch / name)
            failure = outcome.failure
            try:
                captured = read_capture(link)
            except CorruptCaptureError as error:
                captured, failure = {}, failure or Failure(cause="capture", detail=str(error))
        episode = Episode(id=name, task=task.name, metadata=task.metadata, harness=harness, **captured)
        episode.seconds = round(time.monotonic() - started, 3)
        if failure:
            episode.failure, episode.ending = failure, None
        else:
            episode.grade, episode.ending = outcome.grade, outcome.ending or episode.ending
        return episode


def _local_sandbox(settings: EpisodeSettings, socket: Path) -> EnvironmentConfig:
    if settings.harness == "shell" or settings.resident:  # the harness is outside, so nothing needs a way out
        return EnvironmentConfig(import_path=IMPORT_PATH)
    return EnvironmentConfig(
        import_path=IMPORT_PATH,
        kwargs={
            "model_socket": str(socket),
            "model_port": _PORT_IN_SANDBOX,
            "read_only": harness_programs(settings),
            "harness_memory_mb": _HARNESS_MEMORY_MB,
        },
    )
