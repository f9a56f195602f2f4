"""OpenCode kept running between episodes, since starting it costs several times what an episode does.

A resident is `opencode serve` in a sandbox of its own, where nothing that the policy writes is ever run. It plays one
episode at a time, in a new session, and its `shell` passes each command to that episode's sandbox. This suits only the
lean profile: OpenCode's other tools would act on the resident's files.
"""

import asyncio
import json
import secrets
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from harbor.environments.base import BaseEnvironment

from harness_rl.rollout.harnesses import opencode
from harness_rl.rollout.harnesses.base import ModelAccess
from harness_rl.rollout.machine import harness_programs
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.sandbox_prep.local import SandboxError
from harness_rl.sandbox_prep.local.dockerfile import Image
from harness_rl.sandbox_prep.local.files import inside
from harness_rl.sandbox_prep.local.layout import Layout
from harness_rl.sandbox_prep.local.limits import Limits
from harness_rl.sandbox_prep.local.machine import Machine

MOST_EPISODES = 200
"""After these a resident is replaced, since its memory grows."""

_SHELL, _SOCKET, _REQUEST = inside("/opt/relay/bash"), "run/bash", inside("/run/request")
_LONG_OUTPUTS = inside(f"{opencode.STATE}/data/opencode/tool-output")
_CONNECT = "exec 3<>/dev/tcp/127.0.0.1/4096"
# The port is open before the server answers on it, and a request that comes between the two is lost.
_SERVE = (
    "opencode serve --hostname 127.0.0.1 --port 4096 >/run/log 2>&1 & "
    "until grep -qs listening /run/log; do kill -0 $! || { tail -c 600 /run/log; exit 1; }; sleep 0.2; done"
)


class Resident:
    def __init__(self, settings: EpisodeSettings, proxy_socket: Path, port: int) -> None:
        self.key = f"s{secrets.token_hex(12)}"
        """Its configuration is read once, so its episodes take turns with one key. No agent can see it."""
        self.episodes = 0
        self.clean = True
        """Whether its last session ended by itself and was deleted."""
        self._settings, self._url = settings, f"http://127.0.0.1:{port}"
        self._layout = Layout({inside(place): Path(path) for place, path in harness_programs(settings).items()})
        self._machine = Machine(
            Image(), self._layout, Limits(memory_mb=4096), cpus=1, model_socket=str(proxy_socket), model_port=port
        )
        self._made: list[PurePosixPath] = []

    async def start(self) -> None:
        if self.episodes:
            return
        self.clean = False
        await self._machine.start()
        root = self._machine.root
        root.write(_SHELL, Path(__file__).with_name("resident_bash.py"), 0o755)
        root.make_dir(_REQUEST.parent)
        for name, text in opencode.state_files(self._settings, self._url, self.key, shell=str(_SHELL)).items():
            root.write(inside(name, opencode.STATE), text.encode())
        outcome = await self._machine.run(_SERVE, None, opencode.ENVIRONMENT, None)
        if outcome.code:
            raise SandboxError(f"OpenCode's server did not start: {outcome.stdout}")

    async def play(self, instruction: str, sandbox: BaseEnvironment, access: ModelAccess) -> str:
        self.clean, self.episodes = False, self.episodes + 1
        workdir = inside(((await sandbox.exec("pwd")).stdout or "/").removesuffix("\n"))
        self._mirror(workdir)
        self._made.clear()  # OpenCode keeps what it has learned of a working directory
        broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        access.link.before_reply = partial(self._mirror_workdirs, sandbox, workdir)
        socket = self._machine.root.path / _SOCKET
        relays: list[asyncio.Task[None]] = []

        def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            relays.append(asyncio.create_task(self._relay(sandbox, broken, reader, writer)))

        server = await asyncio.start_unix_server(relay, socket, limit=1 << 20)
        session = asyncio.create_task(self._session(instruction, workdir))
        try:
            await asyncio.wait([session, broken], return_when=asyncio.FIRST_COMPLETED)
            if broken.done():
                broken.result()
            last_words = session.result()
        finally:
            server.close()
            for task in (session, *relays):  # a command that outlived the agent would take grading for a crash
                task.cancel()
            await asyncio.gather(session, *relays, return_exceptions=True)
        for folder in (_LONG_OUTPUTS, *self._made):
            self._machine.root.remove(folder)
        self.clean = True
        return last_words

    async def remove(self) -> None:
        await self._machine.remove()

    async def _session(self, instruction: str, workdir: PurePosixPath) -> str:
        place = f"/session/{(await self._ask('POST', '/session', workdir, {}))['id']}"
        reply = await self._ask("POST", f"{place}/message", workdir, {"parts": [{"type": "text", "text": instruction}]})
        await self._ask("DELETE", place, workdir, {})
        return json.dumps(reply["info"].get("error", "finished"))[:600]

    async def _ask(self, method: str, path: str, workdir: PurePosixPath, body: object) -> Any:
        """The server's port is inside its sandbox, so bash makes the call from there."""
        content = json.dumps(body)
        self._machine.root.write(
            _REQUEST,
            f"{method} {path}?directory={quote(str(workdir), safe='')} HTTP/1.0\r\nHost: localhost\r\n"
            f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
            f"{content}".encode(),
        )
        outcome = await self._machine.run(f"{_CONNECT}; cat {_REQUEST} >&3; exec cat <&3", None, {}, None)
        head, _, answer = outcome.stdout.partition("\r\n\r\n")
        if head.split(" ")[1:2] == ["200"]:
            with suppress(ValueError):
                return json.loads(answer)
        raise SandboxError(f"OpenCode's server failed at {method} {path}: {(outcome.stdout or outcome.stderr)[:400]}")

    async def _relay(
        self,
        sandbox: BaseEnvironment,
        broken: asyncio.Future[str],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        """Run one command. OpenCode ends one that is out of time by killing its shell, which hangs up on us."""
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            folder, command = [(await reader.readuntil(b"\0"))[:-1].decode(errors="replace") for _ in range(2)]
            running = asyncio.create_task(self._run(sandbox, command, folder))
            hung_up = asyncio.create_task(reader.read())
            try:
                await asyncio.wait([running, hung_up], return_when=asyncio.FIRST_COMPLETED)
            finally:
                running.cancel()
                hung_up.cancel()
                output, _ = await asyncio.gather(running, hung_up, return_exceptions=True)
            if isinstance(output, str):
                writer.write(output.encode(errors="replace"))
                await writer.drain()
            elif isinstance(output, Exception) and not broken.done():
                broken.set_exception(output)

    async def _run(self, sandbox: BaseEnvironment, command: str, folder: str) -> str:
        # OpenCode tells the model that all of a long output is in a file here.
        if (saved := self._machine.root.path / _LONG_OUTPUTS.relative_to("/")).is_dir():
            await sandbox.upload_dir(saved, str(_LONG_OUTPUTS))
        return (await sandbox.exec(f"exec /bin/bash -c {shlex.quote(command)} 2>&1", cwd=folder)).stdout or ""

    async def _mirror_workdirs(self, sandbox: BaseEnvironment, workdir: PurePosixPath, message: dict[str, Any]) -> None:
        """OpenCode enters a call's `workdir` before it starts the shell, so one that the agent has must be here too."""
        for call in message.get("tool_calls") or []:
            # A call that cannot be read is for OpenCode to refuse, and a dead sandbox shows at the command.
            with suppress(ValueError, LookupError, TypeError, OSError, SandboxError):
                folder = inside(json.loads(call["function"]["arguments"])["workdir"], workdir)
                if not (await sandbox.exec(f"test -d {shlex.quote(str(folder))}")).return_code:
                    self._mirror(folder)

    def _mirror(self, folder: PurePosixPath) -> None:
        missing = [place for place in (folder, *folder.parents) if not self._machine.root.is_dir(place)]
        if missing and not self._layout.covers(folder):
            self._machine.root.make_dir(folder)
            self._made.append(missing[-1])


class ResidentOpenCode:
    """A resident, as the harness of one episode."""

    def __init__(self, resident: Resident, access: ModelAccess) -> None:
        self._resident, self._access = resident, access

    async def install(self, sandbox: BaseEnvironment) -> None:
        await self._resident.start()

    async def solve(self, instruction: str, sandbox: BaseEnvironment) -> str:
        return await self._resident.play(instruction, sandbox, self._access)


class Residents:
    """As many as there have been episodes at once. One whose episode was cut short is not used again."""

    def __init__(self, settings: EpisodeSettings, proxy_socket: Path, port: int) -> None:
        self._new = partial(Resident, settings, proxy_socket, port)
        self._idle: list[Resident] = []

    @asynccontextmanager
    async def one(self) -> AsyncIterator[Resident]:
        resident = self._idle.pop() if self._idle else self._new()
        try:
            yield resident
        finally:
            if resident.clean and resident.episodes < MOST_EPISODES:
                self._idle.append(resident)
            else:
                await resident.remove()

    async def close(self) -> None:
        await asyncio.gather(*(resident.remove() for resident in self._idle))
        self._idle.clear()
