"""OpenEnv's capture proxy, served on a private socket. Every reach into OpenEnv's app state is here.

OpenEnv's own server listens on every interface and shares one client among all episodes. We serve its app
ourselves, and replace its pool of clients so that each episode has an `EngineLink`.
"""

import asyncio
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import uvicorn
from openenv.core.harness.capture.server import create_app
from openenv.core.harness.capture.sessions import Upstream

from harness_rl.rollout.engine import EngineLink
from harness_rl.rollout.sender import Send
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.sandbox_prep.errors import InputError

logger = logging.getLogger(__name__)

MODEL_ALIAS = "policy"
"""The name that a harness sees. OpenCode puts it in the prompt, so it must not change with the policy version."""

# OpenEnv's warnings quote the episode's key, and say nothing that the episode's failure does not.
logging.getLogger("intercept").setLevel(logging.CRITICAL)


class _Links(dict[str, EngineLink]):
    """Takes the place of OpenEnv's `UpstreamPool`, which would probe the server for every new adapter name."""

    async def resolve(self, upstream: Upstream) -> tuple[EngineLink, str]:
        link = self[upstream.llm_url]
        return link, link.session.capture_level


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the program that plays the episodes."""
        yield


class Proxy:
    """Mints one key per episode, and records what the model is asked and samples under that key."""

    def __init__(self, settings: EpisodeSettings, *, tokens: bool) -> None:
        self._settings = settings
        self._level = "tokens" if tokens else "text"
        # Nobody is told the admin key, so the routes that list and export captures are closed to all.
        self._app = create_app(model=MODEL_ALIAS, admin_key=secrets.token_hex(32), max_output_tokens=None)
        self._app.state.upstreams = self._links = _Links()

    @contextmanager
    def episode(self, send: Send, key: str | None = None) -> Iterator[EngineLink]:
        name = secrets.token_hex(8)
        session = self._app.state.registry.create(
            key,
            upstream=Upstream(llm_url=name, model=MODEL_ALIAS),
            capture_level=self._level,
            max_model_calls=self._settings.max_model_calls,
            sampling={"temperature": self._settings.temperature} if self._level == "tokens" else None,
        )
        self._links[name] = EngineLink(send, session, self._settings)
        try:
            yield self._links[name]
        finally:
            self._app.state.registry.delete(session.session_id)
            self._links.pop(name).close()

    @asynccontextmanager
    async def serving(self, path: Path, host: str | None = None, port: int = 0) -> AsyncIterator[int | None]:
        """Listen on a unix socket and, for containers, on a port of `host`, which is yielded. 0 is any."""
        self._path, self._host, self._port = path, host, port
        try:
            self._start()
        except OSError as error:
            raise InputError(
                f"the capture proxy cannot listen on {f'{host}:{port}' if host else path}: {error}"
            ) from None
        keeping = asyncio.create_task(self._keep_alive())
        try:
            yield self._port if host else None
        finally:
            keeping.cancel()
            await asyncio.gather(keeping, return_exceptions=True)
            await self._stop()

    def _start(self) -> None:
        self._path.unlink(missing_ok=True)
        self._listeners = [socket.socket(socket.AF_UNIX)]
        self._listeners[0].bind(str(self._path))
        self._listeners[0].listen(1024)
        if self._host:
            self._listeners.append(socket.create_server((self._host, self._port), backlog=1024))
            self._port = self._listeners[1].getsockname()[1]
        config = uvicorn.Config(
            self._app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=3600,
            timeout_graceful_shutdown=1,
        )
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve(self._listeners))

    async def _stop(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._serving])
        if self._server.started and (self._serving.cancelled() or self._serving.exception()):
            await self._server.shutdown(self._listeners)
        for listener in self._listeners:
            listener.close()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.wait([self._serving], timeout=1)
            # A cleaner of the temporary folder can take the socket from a long run.
            if self._serving.done() or not self._path.is_socket():
                logger.warning("the capture proxy stopped answering; restarting it")
                # A reply may have been captured and never delivered, so no episode of the moment can be trusted.
                for link in self._links.values():
                    link.fail("proxy", "the capture proxy was restarted")
                    link.close()
                await self._stop()
                self._start()
