"""One Harbor trial: a sandbox starts, a harness works in it, and the task's verifier grades what it left."""

import asyncio
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from harbor.agents.base import BaseAgent
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext
from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig
from harbor.trial.trial import Trial

from harness_rl.rollout.engine import EngineLink
from harness_rl.rollout.episode import Ending, Failure
from harness_rl.rollout.harnesses.base import AGENT_MARK, Harness
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.sandbox_prep.grades import GradeError, read_grade
from harness_rl.sandbox_prep.task import Task

FIRST_CALL_SECONDS = 300.0
_DEFAULT_TIME_LIMIT = 600.0
_MOST_STOPS = 8
"""Past the budget the proxy answers with a last word, which a harness that insists on tool calls does not take."""
# Harbor's clock would count waits for the model against the agent, so ours decides.
_NEVER = 30 * 86400.0
# In Harbor's other sandboxes, a command that we stop waiting for goes on running. The local one ends everything itself.
_MARKED = f"grep -lsz '^{next(iter(AGENT_MARK))}=' /proc/[0-9]*/environ | cut -d/ -f3"
_END_AGENT = f"for _ in 1 2 3; do kill -9 $({_MARKED}); done; true"


@dataclass(frozen=True)
class Outcome:
    grade: float | None = None
    ending: Ending | None = None
    """Set where the trial, not the conversation, ended the episode."""
    failure: Failure | None = None


class HarnessAgent(BaseAgent):
    """Runs a harness for Harbor, and ends it at the time limit or as soon as the episode is lost.

    Harbor builds agents from a config that it writes to disk, so the live objects and the key are set afterwards.
    """

    harness: Harness
    link: EngineLink
    time_limit: float
    must_end_agent: bool
    timed_out = False
    last_words = ""

    @staticmethod
    def name() -> str:
        return "harness-rl"

    def version(self) -> str | None:
        return None

    async def setup(self, environment: BaseEnvironment) -> None:
        await self.harness.install(environment)

    async def run(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        solving = asyncio.create_task(self.harness.solve(instruction, environment))
        started = time.monotonic()
        try:
            while not (await asyncio.wait([solving], timeout=0.2))[0]:
                self.timed_out = self.link.agent_seconds > self.time_limit
                if self.link.first_call_at is None and time.monotonic() - started > FIRST_CALL_SECONDS:
                    self.last_words = f"still silent after {FIRST_CALL_SECONDS:.0f} s"
                    return
                if self.link.session.budget_stop_count > _MOST_STOPS:
                    return
                if self.timed_out or self.link.failure or getattr(environment, "limit_hit", None):
                    return
            self.last_words = solving.result()
        except httpx.TransportError as error:
            self.link.fail("proxy", f"the capture proxy could not be reached: {error!r}")
        finally:
            solving.cancel()
            await asyncio.gather(solving, return_exceptions=True)
            if self.must_end_agent:
                await environment.exec(_END_AGENT, timeout_sec=60)


async def run_trial(
    task: Task, harness: Harness, link: EngineLink, sandbox: EnvironmentConfig, settings: EpisodeSettings, folder: Path
) -> Outcome:
    """Play `task` with `folder` as Harbor's scratch space. Never raises for a failure of the trial."""
    config = TrialConfig(
        task=TaskConfig(path=task.path),
        agent=AgentConfig(import_path=HarnessAgent.import_path(), override_timeout_sec=_NEVER),
        environment=sandbox,
        trial_name=folder.name,
        trials_dir=folder.parent,
    )
    try:
        trial = await Trial.create(config)
        agent: Any = trial.agent
        agent.harness, agent.link, agent.must_end_agent = harness, link, settings.sandbox != "local"
        agent.time_limit = settings.time_limit or trial.task.config.agent.timeout_sec or _DEFAULT_TIME_LIMIT
        result = await trial.run()
    except Exception as error:
        return Outcome(failure=Failure(cause="sandbox", detail=f"{type(error).__name__}: {error}"[:600]))
    finally:
        _forget_loggers(folder.name)

    problem = result.exception_info
    said = f"{problem.exception_type}: {problem.exception_message}"[:600] if problem else ""
    if link.failure:
        return Outcome(failure=link.failure)
    if problem and result.verifier is None:
        return Outcome(failure=Failure(cause="sandbox", detail=said))
    if not link.replies:
        detail = f"{settings.harness} ended without an answer from the model ({agent.last_words})"
        return Outcome(failure=Failure(cause="harness", detail=detail))
    try:
        grade = read_grade(trial.paths.verifier_dir, settings.reward_key)
    except GradeError as error:
        return Outcome(failure=Failure(cause="grade", detail=f"{error}; {said}" if said else str(error)))
    if getattr(trial.agent_environment, "limit_hit", None):
        return Outcome(grade, "sandbox_limit")
    return Outcome(grade, "time_limit" if agent.timed_out else None)


def _forget_loggers(trial_name: str) -> None:
    """Harbor names loggers after each trial, and `logging` would keep them all for the life of the process."""
    loggers = logging.Logger.manager.loggerDict
    for name in [name for name in list(loggers) if trial_name in name]:
        loggers.pop(name, None)
    for placeholder in list(loggers.values()):
        if isinstance(placeholder, logging.PlaceHolder):
            for logger in [logger for logger in list(placeholder.loggerMap) if trial_name in logger.name]:
                placeholder.loggerMap.pop(logger, None)
