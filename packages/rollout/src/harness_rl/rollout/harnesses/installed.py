"""What the harnesses that are programs in the sandbox have in common."""

import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from pkgutil import resolve_name
from typing import ClassVar

from harbor.environments.base import BaseEnvironment

from harness_rl.rollout.harnesses.base import AGENT_MARK, ModelAccess
from harness_rl.rollout.settings import EpisodeSettings

# Where the local sandbox shows a harness, and where Harbor's installers leave one.
_FIND = '[ -f ~/.nvm/nvm.sh ] && . ~/.nvm/nvm.sh; PATH="$PATH:/opt/harness/bin:$HOME/.local/bin"'


class Installed(ABC):
    program: ClassVar[str]
    version: ClassVar[str]
    version_flag: ClassVar[str] = "--version"
    installer: ClassVar[str]
    """Harbor's agent, as `module:Class`."""
    state: ClassVar[str]
    """Outside the working directory, and outside /logs, which Harbor would copy out after every episode."""
    arguments: ClassVar[str]

    def __init__(self, settings: EpisodeSettings, access: ModelAccess) -> None:
        self.settings, self.access = settings, access

    @abstractmethod
    def environment(self) -> dict[str, str]: ...

    def files(self, instruction: str) -> dict[str, str]:
        """By their paths under `state`."""
        return {}

    async def install(self, sandbox: BaseEnvironment) -> None:
        if self.settings.sandbox == "local":  # which is shown the pinned program instead
            return
        said = (await sandbox.exec(f"{_FIND} {self.program} {self.version_flag}")).stdout or ""
        if self.version not in (word.rstrip(".") for word in said.split()):
            with tempfile.TemporaryDirectory() as logs:
                await resolve_name(self.installer)(logs_dir=Path(logs), version=self.version).install(sandbox)

    async def solve(self, instruction: str, sandbox: BaseEnvironment) -> str:
        with tempfile.TemporaryDirectory() as folder:
            # As an argument the instruction could reach the model quoted and backslashed; on stdin it is left alone.
            for name, text in (self.files(instruction) | {"instruction": instruction}).items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(text.encode())
            await sandbox.upload_dir(folder, self.state)
        result = await sandbox.exec(
            f"{_FIND} {self.program} {self.arguments} <{self.state}/instruction >{self.state}/output 2>&1; "
            f'echo "exit code $?: $(tail -c 600 {self.state}/output)"',
            env=self.environment() | AGENT_MARK,
        )
        return (result.stdout or "").strip()
