"""OpenCode kept running between episodes, since starting it costs several times what an episode does.

A resident plays one episode at a time, in a new session, and its `shell` passes each command to that episode's
sandbox. This suits only the lean profile: OpenCode's other tools would act on the resident's files.
"""

import asyncio
import json
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from harbor.environments.base import BaseEnvironment

from harness_rl.rollout.harnesses.base import Harness, ModelAccess
from harness_rl.rollout.harnesses.resident_server import LONG_OUTPUTS, RequestFailedError, ResidentServer
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.sandbox_prep.local import LocalSandbox, SandboxError
from harness_rl.sandbox_prep.local.files import IN_THE_WAY, inside

MOST_EPISODES = 200
"""After these a resident is replaced, since its memory grows."""

# Quoting could make a command too long to start, so it travels in a variable.
_RUN = 'set -- "$HARNESS_RL_COMMAND"; unset HARNESS_RL_COMMAND; exec /bin/bash -c "$1" 2>&1'


class Resident:
    def __init__(self, settings: EpisodeSettings, proxy_socket: Path, port: int) -> None:
        self.server = ResidentServer(settings, proxy_socket, port)
        self.episodes = 0
        self.reusable = True
        """Whether its last session ended by itself, lost no command, and left nothing behind."""

    async def start(self) -> None:
        if not self.episodes:
            self.reusable = False
            await self.server.start()

    async def play(self, instruction: str, sandbox: LocalSandbox, access: ModelAccess) -> str:
        self.reusable, self.episodes = False, self.episodes + 1
        workdir = inside(((await sandbox.exec("pwd")).stdout or "/").removesuffix("\n"))
        self.server.add_folder(workdir, keep=True)  # OpenCode keeps what it has learned of a working directory
        commands = _Commands(self.server, sandbox, workdir)
        access.link.before_reply, access.link.while_sampling = commands.expect, self.server.paused
        async with commands.relayed():
            session = asyncio.create_task(self._session(instruction, workdir, commands))
            try:
                either: list[asyncio.Future[Any]] = [session, commands.broken]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if commands.broken.done():
                    raise commands.broken.result()
                return session.result()
            except RequestFailedError as error:
                if limit := self.server.limit_hit:
                    # A new OpenCode would have met the same limit, inside the episode's sandbox.
                    sandbox.note_limit(limit)
                    return f"stopped at the limit on {limit}"
                if access.link.replies and not await self.server.was_killed():
                    access.link.fail("unattributed", f"after the policy's reply, {error}")
                raise
            finally:
                session.cancel()
                await asyncio.gather(session, return_exceptions=True)

    async def _session(self, instruction: str, workdir: PurePosixPath, commands: "_Commands") -> str:
        ask = self.server.ask
        place = f"/session/{(await ask('POST', '/session', workdir, {}))['id']}"
        reply = await ask("POST", f"{place}/message", workdir, {"parts": [{"type": "text", "text": instruction}]})
        if lost := commands.arrived < commands.expected:
            await commands.check_shell()
        with suppress(RequestFailedError):  # the episode is whole, whatever becomes of the server now
            await ask("DELETE", place, workdir, {})
            self.reusable = self.server.tidy() and self.server.has_room and not lost
        return json.dumps(reply["info"].get("error", "finished"))[:600]


class _Commands:
    """One episode's commands, on their way from the resident's shell to the episode's sandbox."""

    def __init__(self, server: ResidentServer, sandbox: LocalSandbox, workdir: PurePosixPath) -> None:
        self.expected = self.arrived = 0
        self.broken: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._server, self._sandbox, self._workdir = server, sandbox, workdir
        self._copied: set[tuple[Path, int]] = set()

    @asynccontextmanager
    async def relayed(self) -> AsyncIterator[None]:
        relays: list[asyncio.Task[None]] = []

        def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            relays.append(asyncio.create_task(self._relay(reader, writer)))

        listener = await asyncio.start_unix_server(relay, self._server.socket, limit=1 << 20, backlog=1024)
        try:
            yield
        finally:
            listener.close()
            for task in relays:  # a command that outlived the agent would take grading for a crash
                task.cancel()
            await asyncio.gather(*relays, return_exceptions=True)

    async def expect(self, message: dict[str, Any]) -> None:
        """Count the calls that OpenCode has no reason to refuse, and give it the folders that they name."""
        for call in message.get("tool_calls") or []:
            try:
                name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                folder = inside(arguments.get("workdir", "."), self._workdir)
                timeout = arguments.get("timeout", 1)
                plain = name == "bash" and isinstance(arguments["command"], str) and type(timeout) is int
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                continue
            try:
                there = folder == self._workdir or await self._mirror(folder)
                self.expected += plain and there
            except (OSError, SandboxError) as error:
                self._break(error)

    async def check_shell(self) -> None:
        arrived = self.arrived
        await self._server.try_shell(self._workdir)
        if self.arrived == arrived:
            raise SandboxError("the kept-running OpenCode could not start its shell, so commands were not run")

    async def _mirror(self, folder: PurePosixPath) -> bool:
        """OpenCode enters a call's `workdir` before it starts the shell, so one that the agent has must be there."""
        found = await self._sandbox.exec(f"test -d {shlex.quote(str(folder))}", cwd="/", timeout_sec=30)
        return not found.return_code and self._server.add_folder(folder)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Run one command. OpenCode ends one that is out of time by killing its shell, which hangs up on us."""
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            folder, command = [(await reader.readuntil(b"\0"))[:-1].decode(errors="replace") for _ in range(2)]
            self.arrived += 1
            if not command:
                return
            running = asyncio.create_task(self._run(command, folder))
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
            elif isinstance(output, Exception):
                self._break(output)

    async def _run(self, command: str, folder: str) -> str:
        # OpenCode tells the model that all of a long output is in a file here.
        for file in self._server.long_outputs():
            if (version := (file, file.stat().st_size)) not in self._copied:
                self._copied.add(version)
                with suppress(*IN_THE_WAY):
                    await self._sandbox.upload_file(file, str(LONG_OUTPUTS / file.name))
        result = await self._sandbox.exec(_RUN, cwd=folder, env={"HARNESS_RL_COMMAND": command})
        return f"{result.stdout}{result.stderr}"  # the second says why a command did not start

    def _break(self, error: Exception) -> None:
        if not self.broken.done():
            self.broken.set_result(error)


class ResidentOpenCode(Harness):
    """A resident, as the harness of one episode."""

    def __init__(self, resident: Resident, settings: EpisodeSettings, access: ModelAccess) -> None:
        super().__init__(settings, access)
        self._resident = resident

    async def install(self, sandbox: BaseEnvironment) -> None:
        await self._resident.start()

    async def solve(self, instruction: str, sandbox: BaseEnvironment) -> str:
        assert isinstance(sandbox, LocalSandbox)
        return await self._resident.play(instruction, sandbox, self.access)


class Residents:
    """As many as there have been episodes at once. One whose episode was cut short or odd is not used again."""

    def __init__(self, settings: EpisodeSettings, proxy_socket: Path, port: int) -> None:
        self._new = partial(Resident, settings, proxy_socket, port)
        self._idle: list[Resident] = []

    @asynccontextmanager
    async def one(self) -> AsyncIterator[Resident]:
        while self._idle and not self._idle[-1].server.alive:
            await self._idle.pop().server.remove()
        resident = self._idle.pop() if self._idle else self._new()
        try:
            yield resident
        finally:
            if resident.reusable and resident.episodes < MOST_EPISODES:
                self._idle.append(resident)
            else:
                await resident.server.remove()

    async def close(self) -> None:
        await asyncio.gather(*(resident.server.remove() for resident in self._idle))
        self._idle.clear()
