"""Run commands in one living sandbox. Its files belong to a `Root`, and outlast it."""

import asyncio
import contextlib
import itertools
import marshal
import os
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from harness_rl.sandbox_prep.local.errors import SandboxError
from harness_rl.sandbox_prep.local.files import Root
from harness_rl.sandbox_prep.local.keeper import Keeper
from harness_rl.sandbox_prep.local.layout import Layout, bash
from harness_rl.sandbox_prep.local.limits import MB, Limits
from harness_rl.sandbox_prep.local.relay import relay

KILLED = 137
TIMED_OUT = 124
_KILL_TIMEOUT_S = 10
_MAX_OPEN_STREAMS = 128


@dataclass(frozen=True)
class Outcome:
    stdout: str
    stderr: str
    code: int


class Namespace:
    def __init__(self, layout: Layout, root: Root, limits: Limits, model_socket: str | None, model_port: int) -> None:
        self._limits, self._folder = limits, root.path.parent
        self._loop = asyncio.get_running_loop()
        self._names = itertools.count()
        self._waiting: dict[int, asyncio.Future[int | None]] = {}
        self._streams: list[_Stream] = []
        self._control: asyncio.Future[socket.socket] = self._loop.create_future()
        self._keeper = Keeper(layout, root, limits, model_port if model_socket else 0)
        self._life = asyncio.create_task(self._live(model_socket))

    @property
    def limit_hit(self) -> str | None:
        return self._keeper.limit_hit

    async def ready(self) -> None:
        await asyncio.shield(self._control)

    async def stop(self) -> None:
        """Returns when every process in the sandbox is dead."""
        self._keeper.stop()
        await asyncio.shield(self._life)

    async def run(self, command: str, directory: str, environment: dict[str, str], timeout: float | None) -> Outcome:
        """A command that is cancelled or out of time is killed, with all that it started."""
        with self._keeper.during_a_command():
            return await self._run(command, directory, environment, timeout)

    async def _run(self, command: str, directory: str, environment: dict[str, str], timeout: float | None) -> Outcome:
        await self.ready()
        if self._life.done():
            return self._cut_short("", "")
        name = next(self._names)
        ended = self._waiting[name] = self._loop.create_future()
        stdout, stderr = self._new_stream(), self._new_stream()
        request = marshal.dumps(([bash(), "-c", command], directory, environment, self._limits.rlimits()))
        try:
            # A file, because a request may not fit in a packet, and conda's Python has no memfd_create.
            with tempfile.TemporaryFile(dir=self._folder) as file:
                file.write(request)
                file.flush()
                self._send(b"run %d" % name, [file.fileno(), stdout.inlet, stderr.inlet])
        finally:
            os.close(stdout.inlet)
            os.close(stderr.inlet)
        try:
            in_time, _ = await asyncio.wait([ended], timeout=timeout)
        finally:
            if not ended.done():
                self._send(b"kill %d" % name, [])
                if not (await asyncio.wait([ended], timeout=_KILL_TIMEOUT_S))[0]:
                    self._keeper.stop("processes")
        code = await ended
        output, errors = stdout.take(), stderr.take()
        if code is None or self.limit_hit:
            await self.stop()
            return self._cut_short(output, errors)
        if not in_time:
            return Outcome(output, f"{errors}The command was stopped after {timeout} seconds.\n", TIMED_OUT)
        return Outcome(output, errors, code)

    def _cut_short(self, stdout: str, stderr: str) -> Outcome:
        if not self.limit_hit:
            raise SandboxError(f"the sandbox died: {self._keeper.error or 'its first process was killed'}")
        return Outcome(stdout, f"{stderr}The sandbox was stopped at its limit on {self.limit_hit}.\n", KILLED)

    def _send(self, message: bytes, descriptors: list[int]) -> None:
        try:
            socket.send_fds(self._control.result(), [message], descriptors)
        except OSError:
            self._keeper.stop()

    def _new_stream(self) -> "_Stream":
        self._streams = [stream for stream in self._streams if stream.open]
        if len(self._streams) >= _MAX_OPEN_STREAMS:
            self._keeper.stop("processes")
        self._streams.append(_Stream(self._limits.output_mb * MB, lambda: self._keeper.stop("output")))
        return self._streams[-1]

    async def _live(self, model_socket: str | None) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._keeper.stop)
            try:
                control, listener = await asyncio.shield(asyncio.wrap_future(self._keeper.started))
            except SandboxError as error:
                self._control.set_exception(error)
                return
            cleanup.enter_context(control)
            self._control.set_result(control)
            helpers = [asyncio.create_task(self._listen(control))]
            if listener and model_socket:
                helpers.append(asyncio.create_task(relay(cleanup.enter_context(listener), model_socket)))
            for helper in helpers:
                helper.add_done_callback(lambda _: self._keeper.stop())
            try:
                await asyncio.shield(asyncio.wrap_future(self._keeper.ended))
            finally:
                for helper in helpers:
                    helper.cancel()
                await asyncio.gather(*helpers, return_exceptions=True)
                for stream in self._streams:
                    stream.close()
                while self._waiting:
                    self._waiting.popitem()[1].set_result(None)

    async def _listen(self, control: socket.socket) -> None:
        while message := await self._loop.sock_recv(control, 64):
            name, code = map(int, message.split())
            self._waiting.pop(name).set_result(code)


class _Stream:
    """A command's stdout or stderr. It is read on after the command, because a background child may still write."""

    def __init__(self, max_bytes: int, on_overflow: Callable[[], None]) -> None:
        self._left, self._on_overflow = max_bytes, on_overflow
        self._kept: bytearray | None = bytearray()
        self._loop = asyncio.get_running_loop()
        self._outlet, self.inlet = os.pipe()
        self.open = True
        os.set_blocking(self._outlet, False)
        self._loop.add_reader(self._outlet, self._read)

    def take(self) -> str:
        self._read()
        kept, self._kept = self._kept or b"", None
        return kept.decode(errors="replace")

    def close(self) -> None:
        if self.open:
            self.open = False
            self._loop.remove_reader(self._outlet)
            os.close(self._outlet)

    def _read(self) -> None:
        if not self.open:
            return
        try:
            data = os.read(self._outlet, MB)  # no less than a pipe can hold
        except BlockingIOError:
            return
        if self._kept is not None:
            self._kept += data[: self._left]
        self._left -= len(data)
        if self._left < 0:
            self._on_overflow()
        if self._left < 0 or not data:
            self.close()
