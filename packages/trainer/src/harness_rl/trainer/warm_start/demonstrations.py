"""Episodes as conversations, in the form in which the recipe's harness would show them to the model.

One episode is played through the real harness, which gives its system prompt and its tools. Solutions go through the
`shell` harness, which starts at once and words a command's result the same way. Terminus-2 has no tools, so it plays
them itself.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness_rl.common.errors import HarnessRLError
from harness_rl.rollout import Episode, EpisodeRunner, EpisodeSettings, default_concurrency, default_processes
from harness_rl.rollout.testing import Reply, ScriptedEngine, play_commands, type_commands
from harness_rl.sandbox_prep import Task, solution_commands

Json = dict[str, Any]
NOT_EXEMPLARY = "that did not solve their task and then stop"
_WORTH_A_PROCESS = 128
"""Solutions. Fewer are played sooner than another process starts."""


@dataclass(frozen=True)
class Demonstration:
    messages: list[Json]
    tools: list[Json]


@dataclass(frozen=True)
class Frame:
    """A harness's system prompt and tools."""

    system: list[Json]
    tools: list[Json]

    def around(self, messages: list[Json]) -> Demonstration:
        own = (message for message in messages if message["role"] != "system")
        return Demonstration([*self.system, *own], self.tools)

    def offers_the_tools_of(self, messages: list[Json]) -> bool:
        called = {call["function"]["name"] for message in messages for call in message.get("tool_calls") or []}
        return called <= {tool["function"]["name"] for tool in self.tools}


def exemplary(episode: Episode) -> bool:
    return (episode.grade or 0) >= 1 and episode.ending == "finished"


async def harness_frame(task: Task, settings: EpisodeSettings) -> Frame:
    with ScriptedEngine(play_commands([])) as engine:
        async with EpisodeRunner(settings, engine.url, engine.model) as runner:
            sample = await runner.run(task)
    if sample.failure:
        raise HarnessRLError(f"{settings.harness} could not play {task.name}: {sample.failure.detail}")
    system = [message for message in sample.transcript if message["role"] == "system"]
    return Frame(system, next((request["tools"] for request in engine.requests if request.get("tools")), []))


async def play_solutions(
    tasks: Sequence[Task], settings: EpisodeSettings, on_played: Callable[[], None] = lambda: None
) -> list[Episode]:
    player, say = ("terminus-2", type_commands) if settings.harness == "terminus-2" else ("shell", play_commands)
    scripts = {task.name: say(solution_commands(task) or []) for task in tasks}

    def script(request: Json) -> Reply:
        return scripts[request["model"]](request)

    async def play(task: Task) -> Episode:
        async with slots:
            episode = await runner.run(task, task.name)
        on_played()
        return episode

    playing = settings.model_copy(update={"harness": player, "compaction": False})
    in_flight = default_concurrency(playing)
    slots = asyncio.Semaphore(in_flight)
    processes = min(default_processes(playing, in_flight), len(tasks) // _WORTH_A_PROCESS)
    with ScriptedEngine(script) as engine:
        engine.adapters |= dict.fromkeys(scripts, "")  # a served name for each task tells the script which it is
        async with EpisodeRunner(
            playing, engine.url, engine.model, capture_tokens=False, processes=processes if processes > 1 else 0
        ) as runner:
            return await asyncio.gather(*map(play, tasks))
