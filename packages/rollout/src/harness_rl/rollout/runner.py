"""Play tasks against a policy server."""

import asyncio
import logging
import shutil
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

import httpx
from harbor.models.trial.config import EnvironmentConfig
from openenv.core.harness.capture.upstream import openai_api_base

from harness_rl.rollout.capture import CorruptCaptureError, read_capture
from harness_rl.rollout.engine import Served
from harness_rl.rollout.episode import Episode, Failure
from harness_rl.rollout.harnesses.base import Harness, ModelAccess
from harness_rl.rollout.harnesses.opencode import OpenCode
from harness_rl.rollout.harnesses.resident import ResidentOpenCode, Residents
from harness_rl.rollout.harnesses.shell import Shell
from harness_rl.rollout.machine import harness_programs, prepare
from harness_rl.rollout.providers import provider_config, route_to_proxy
from harness_rl.rollout.proxy import Proxy
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.rollout.trial import run_trial
from harness_rl.sandbox_prep.errors import HarnessRLError
from harness_rl.sandbox_prep.local import IMPORT_PATH
from harness_rl.sandbox_prep.local.scratch import Scratch
from harness_rl.sandbox_prep.task import Task

logger = logging.getLogger(__name__)

_HARNESSES: dict[str, type[Harness]] = {"opencode": OpenCode, "shell": Shell}
_HARNESS_MEMORY_MB = {"opencode": 1024, "shell": 0}
_PORT_IN_SANDBOX = 18421  # not one that a task's own server would pick


class EpisodeRunner:
    """`async with EpisodeRunner(settings, policy_url) as runner: episode = await runner.run(task)`.

    `model` is the name to ask the server for, by default the first that it lists. With `capture_tokens=False` any
    OpenAI-compatible server will do, and episodes have no turns to train on. A server that stops answering is tried
    for `patience` seconds, at no cost to the agent, before the episode counts as failed. `label` marks sandboxes, where
    their provider can.
    """

    def __init__(
        self,
        settings: EpisodeSettings,
        policy_url: str,
        model: str | None = None,
        api_key: str | None = None,
        capture_tokens: bool = True,
        patience: float = 120.0,
        label: str = "episodes",
    ) -> None:
        self.settings = settings
        self._url, self._model, self._api_key = policy_url, model, api_key
        self._tokens, self._patience, self._label = capture_tokens, patience, label

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(prepare, self.settings)
        async with AsyncExitStack() as stack:
            scratch = Scratch()  # which the next runner sweeps away if this one is killed
            stack.callback(scratch.remove)
            self._scratch = scratch.path
            engine = await stack.enter_async_context(self._engine_client())
            self._model = self._model or await _first_model(engine)
            self._proxy = Proxy(self.settings, engine, tokens=self._tokens, patience=self._patience)
            socket = self._scratch / "proxy"
            if self.settings.sandbox == "local":
                await stack.enter_async_context(self._proxy.serving(socket))
                self._proxy_url, self._sandbox = f"http://127.0.0.1:{_PORT_IN_SANDBOX}", self._local_sandbox(socket)
            else:
                route = route_to_proxy(self.settings)
                port = await stack.enter_async_context(self._proxy.serving(socket, *(route[:2] if route else ())))
                self._proxy_url = route.url_at(port) if route else ""
                self._sandbox = provider_config(self.settings, self._label)
                # Some providers hold a thread for as long as an agent runs, and asyncio has at most 32.
                asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1024))
            self._residents = Residents(self.settings, socket, _PORT_IN_SANDBOX)
            stack.push_async_callback(self._residents.close)
            transport = httpx.AsyncHTTPTransport(uds=str(socket), limits=httpx.Limits(max_connections=None))
            client = httpx.AsyncClient(base_url="http://proxy", transport=transport, timeout=None)
            self._proxy_client = await stack.enter_async_context(client)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def run(self, task: Task, model: str | Callable[[], tuple[str, int]] | None = None) -> Episode:
        """Play `task` once, trying again after a failure of ours. The episode has a grade, or says why not.

        While weights change, pass as `model` a function that gives the served name and the policy version of the
        moment. It is asked before every call of the model.
        """

        def policy() -> Served:
            return Served(*model()) if callable(model) else Served(model or str(self._model))

        failures: list[Failure] = []
        while True:
            episode = await self._try(task, policy)
            episode.retried = list(failures)
            if episode.failure is None or episode.failure.cause == "stale" or len(failures) == self.settings.retries:
                return episode
            failures.append(episode.failure)
            logger.warning("%s: trying again after: %s: %s", task.name, episode.failure.cause, episode.failure.detail)
            await asyncio.sleep(min(0.25 * 2 ** len(failures), 16))

    async def _try(self, task: Task, policy: Callable[[], Served]) -> Episode:
        started, name = time.monotonic(), uuid.uuid4().hex[:16]
        async with AsyncExitStack() as stack:
            resident = await stack.enter_async_context(self._residents.one()) if self.settings.resident else None
            link = stack.enter_context(self._proxy.episode(policy, resident.key if resident else None))
            access = ModelAccess(self._proxy_url, self._proxy_client, link)
            harness = (
                ResidentOpenCode(resident, access)
                if resident
                else _HARNESSES[self.settings.harness](self.settings, access)
            )
            try:
                outcome = await run_trial(task, harness, link, self._sandbox, self.settings, self._scratch / name)
            finally:
                shutil.rmtree(self._scratch / name, ignore_errors=True)
            failure = outcome.failure
            try:
                captured = read_capture(link)
            except CorruptCaptureError as error:
                captured, failure = {}, failure or Failure(cause="capture", detail=str(error))
        episode = Episode(id=name, task=task.name, metadata=task.metadata, harness=self.settings.harness, **captured)
        episode.seconds = round(time.monotonic() - started, 3)
        if failure:
            detail = failure.detail.replace(self._api_key, "[key]") if self._api_key else failure.detail
            episode.failure, episode.ending = Failure(cause=failure.cause, detail=detail), None
        else:
            episode.grade, episode.ending = outcome.grade, outcome.ending or episode.ending
        return episode

    def _engine_client(self) -> httpx.AsyncClient:
        key = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        return httpx.AsyncClient(
            base_url=openai_api_base(self._url),
            headers={"Content-Type": "application/json", **key},
            timeout=httpx.Timeout(900, connect=30),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            # A proxy named in the environment cannot reach this machine's loopback.
            trust_env=httpx.URL(self._url).host not in ("127.0.0.1", "localhost", "::1"),
        )

    def _local_sandbox(self, socket: Path) -> EnvironmentConfig:
        if self.settings.resident:
            return EnvironmentConfig(import_path=IMPORT_PATH)
        return EnvironmentConfig(
            import_path=IMPORT_PATH,
            kwargs={
                # The shell harness calls the model from this process, so its sandbox needs no way out at all.
                "model_socket": None if self.settings.harness == "shell" else str(socket),
                "model_port": _PORT_IN_SANDBOX,
                "read_only": harness_programs(self.settings),
                "harness_memory_mb": _HARNESS_MEMORY_MB[self.settings.harness],
            },
        )


async def _first_model(engine: httpx.AsyncClient) -> str:
    try:
        return str((await engine.get("/models")).raise_for_status().json()["data"][0]["id"])
    except (httpx.HTTPError, ValueError, LookupError) as error:
        raise HarnessRLError(f"the policy server at {engine.base_url} lists no model: {error!r}") from None
