"""What a harness is given, and what it must do."""

from dataclasses import dataclass
from typing import Protocol

import httpx
from harbor.environments.base import BaseEnvironment

from harness_rl.rollout.engine import EngineLink
from harness_rl.rollout.settings import EpisodeSettings

AGENT_MARK = {"HARNESS_RL_AGENT": "1"}
"""In the environment of all that a harness starts, by which it is found and ended before grading."""


@dataclass(frozen=True)
class ModelAccess:
    """The ways to the capture proxy, and one episode's key to it."""

    url: str
    """From inside the sandbox."""
    client: httpx.AsyncClient
    """From this process."""
    link: EngineLink

    @property
    def key(self) -> str:
        return str(self.link.session.session_id)


class Harness(Protocol):
    def __init__(self, settings: EpisodeSettings, access: ModelAccess) -> None: ...

    async def install(self, sandbox: BaseEnvironment) -> None: ...

    async def solve(self, instruction: str, sandbox: BaseEnvironment) -> str:
        """Work on the task until done. Returns the harness's last words, which explain a failure to start."""
        ...
