"""`opencode serve` in a sandbox of its own, where nothing that the policy writes is ever run.

All that an episode can do to its files is add empty folders outside the server's own, which go when it ends.
"""

import errno
import json
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

import psutil

from harness_rl.rollout.harnesses import opencode
from harness_rl.rollout.play.capacity import harness_programs
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.sandbox_prep.local import SandboxError
from harness_rl.sandbox_prep.local.dockerfile import Image
from harness_rl.sandbox_prep.local.files import MAX_DEPTH, inside, remove_tree
from harness_rl.sandbox_prep.local.layout import Layout
from harness_rl.sandbox_prep.local.limits import MB, Limits
from harness_rl.sandbox_prep.local.machine import Machine

LONG_OUTPUTS = inside(f"{opencode.STATE}/data/opencode/tool-output")

_OWN = inside("/.resident")  # resident_bash.py names it too
_SHELL, _SOCKET, _REQUEST, _LOG, _EXIT = (_OWN / name for name in ("bash", "socket", "request", "log", "exit"))
_LIMITS = Limits(memory_mb=4096)
_CONNECT = "exec 3<>/dev/tcp/127.0.0.1/4096"
# The port is open before the server answers on it, and a request that comes between the two is lost.
_SERVE = (
    f"(opencode serve --hostname 127.0.0.1 --port 4096; echo $? >{_EXIT}) >{_LOG} 2>&1 & "
    f"until grep -qs listening {_LOG}; do kill -0 $! || {{ tail -c 600 {_LOG}; exit 1; }}; sleep 0.2; done"
)
_KILLED_FROM_OUTSIDE = ("129", "130", "137", "143")


class RequestFailedError(SandboxError):
    """The server's sandbox is alive, and the server gave no usable answer."""


class ResidentServer:
    def __init__(self, settings: EpisodeSettings, proxy_socket: Path, port: int) -> None:
        self.key = f"s{secrets.token_hex(12)}"
        """Its configuration is read once, so its episodes take turns with one key. No agent can see it."""
        self._files = opencode.state_files(settings, f"http://127.0.0.1:{port}", self.key, shell=str(_SHELL))
        self._layout = Layout({inside(place): Path(path) for place, path in harness_programs(settings).items()})
        self._machine = Machine(Image(), self._layout, _LIMITS, cpus=1, model_socket=str(proxy_socket), model_port=port)
        self._added: list[Path] = []
        self._process: psutil.Process | None = None

    @property
    def socket(self) -> Path:
        """Where its shell sends each command."""
        return self._machine.socket_path(_SOCKET)

    @property
    def alive(self) -> bool:
        return self._machine.alive

    @property
    def limit_hit(self) -> str | None:
        return self._machine.limit_hit

    @property
    def has_room(self) -> bool:
        """Whether so much memory is left that an episode which exhausts it has only itself to blame."""
        return self._machine.memory_bytes < _LIMITS.memory_mb * MB / 3

    async def start(self) -> None:
        await self._machine.start()
        self._machine.root.write(_SHELL, Path(__file__).with_name("resident_bash.py"), 0o755)
        for name, text in self._files.items():
            self._machine.root.write(inside(name, opencode.STATE), text.encode())
        started = await self._machine.run(_SERVE, None, opencode.ENVIRONMENT, None)
        if started.code:
            raise SandboxError(f"OpenCode's server did not start: {started.stdout}")
        self._process = next(filter(self._is_server, psutil.Process().children(recursive=True)), None)

    def _is_server(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return process.name() == "opencode" and self._on_host(_LOG).samefile(f"/proc/{process.pid}/fd/1")
        return False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Its runtime collects garbage on a timer that no setting stops, so even waiting would cost CPU time."""
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number: signal.Signals) -> None:
        if self._process:
            with suppress(psutil.Error):  # it has ended, which the request under way will report
                self._process.send_signal(number)

    async def remove(self) -> None:
        await self._machine.remove()

    async def ask(self, method: str, path: str, workdir: PurePosixPath, body: object) -> Any:
        """The server's port is inside its sandbox, so bash makes the call from there."""
        content = json.dumps(body)
        self._machine.root.write(
            _REQUEST,
            f"{method} {path}?directory={quote(str(workdir), safe='')} HTTP/1.0\r\nHost: localhost\r\n"
            f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
            f"{content}".encode(),
        )
        said = await self._machine.run(f"{_CONNECT}; cat {_REQUEST} >&3; exec cat <&3", None, {}, None)
        head, _, answer = said.stdout.partition("\r\n\r\n")
        if head.split(" ")[1:2] == ["200"]:
            with suppress(ValueError):
                return json.loads(answer)
        raise RequestFailedError(f"OpenCode's server failed at {method} {path}: {(said.stdout or said.stderr)[:400]}")

    async def was_killed(self) -> bool:
        """After a failed request: whether a signal ended the server, which no episode can send it."""
        wait = f"for _ in 1 2 3 4 5; do [ -s {_EXIT} ] || sleep 0.2; done; cat {_EXIT}"
        return (await self._machine.run(wait, None, {}, None)).stdout.strip() in _KILLED_FROM_OUTSIDE

    async def try_shell(self, workdir: PurePosixPath) -> None:
        """Start its shell as OpenCode would, with an empty command."""
        await self._machine.run(f"{_SHELL} -c ''", str(workdir), {}, 60)

    def long_outputs(self) -> list[Path]:
        return sorted(self._on_host(LONG_OUTPUTS).glob("*"))

    def add_folder(self, folder: PurePosixPath, keep: bool = False) -> bool:
        """Make `folder` exist until `tidy`, or with `keep` for good, if that changes nothing that is there."""
        if self._layout.covers(folder):
            return True
        if len(folder.parts) >= MAX_DEPTH or folder.is_relative_to(_OWN) or folder.is_relative_to(opencode.STATE):
            return False
        for place in (*reversed(folder.parents), folder):
            if not self._machine.root.is_dir(place):
                try:
                    self._on_host(place).mkdir()
                except OSError as error:
                    if error.errno in (errno.EEXIST, errno.ENAMETOOLONG):  # a file or a link of the server's is there
                        return False
                    raise
                if not keep:
                    self._added.append(self._on_host(place))
        return True

    def tidy(self) -> bool:
        """Take away what an episode added. False if the server has written into any of it."""
        remove_tree(self._on_host(LONG_OUTPUTS))
        with suppress(OSError):
            while self._added:
                self._added[-1].rmdir()
                self._added.pop()
        return not self._added

    def _on_host(self, place: PurePosixPath) -> Path:
        return self._machine.root.path / place.relative_to("/")
