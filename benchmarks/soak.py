"""Play many `shell` episodes, one in ten of them hit by a fault, and look for wrong grades and leaks.

    uv run python benchmarks/soak.py [EPISODES]

The sandbox, Harbor and the proxy are real. The engine is scripted, in a process of its own so that it can be killed.
"""

import asyncio
import gc
import logging
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from harness_rl.rollout.serving.process import free_port
from harness_rl.rollout.testing import Reply, ScriptedEngine, play_commands

IN_FLIGHT = 8
ENGINE_FAULTS = {
    "dropped connection": Reply("Done.", drop=True),
    "429": Reply(status=429, headers={"Retry-After": "1"}),
    "corrupt capture": Reply("Done.", corrupt=True),
}
# A killed engine or proxy hits every episode in flight.
WEIGHTS = {**dict.fromkeys(ENGINE_FAULTS, 6), "killed sandbox": 5, "killed engine": 1, "killed proxy": 1}


def serve(port):
    """An episode's model name is its answer and its fault, which strikes once the answer is on disk."""

    class EveryName(dict):
        def __contains__(self, name):
            return True

    def script(request):
        engine.requests.clear()
        answer, fault = request["model"].split("/")
        if fault in ENGINE_FAULTS:
            return ENGINE_FAULTS[fault]
        return play_commands([f"echo {answer} > answer.txt"])(request)

    with ScriptedEngine(script, port=port) as engine:
        engine.adapters = EveryName()
        sys.stdin.read()


class Soak:
    def __init__(self, task):
        self.task, self.port, self.dice = task, free_port(), random.Random(0)
        self.injected, self.retried, self.outcomes = Counter(), Counter(), Counter()
        self.start_engine()

    def start_engine(self):
        self.engine = subprocess.Popen([sys.executable, __file__, "serve", str(self.port)], stdin=subprocess.PIPE)

    def stop_engine(self):
        self.engine.kill()
        self.engine.communicate()

    def strike(self, fault, runner):
        if fault == "killed engine":
            self.stop_engine()
            self.start_engine()
        elif fault == "killed proxy":
            runner._player.proxy._serving.cancel()
        elif fault == "killed sandbox":
            try:
                children = psutil.Process().children(recursive=True)
                self.dice.choice([child for child in children if "bwrap" in child.name()]).kill()
            except (psutil.NoSuchProcess, IndexError):
                fault = "missed sandbox"
        self.injected[fault] += 1

    async def play(self, runner):
        answer, calls = self.dice.choice([42, 7]), 0
        fault = self.dice.choices(list(WEIGHTS), list(WEIGHTS.values()))[0] if self.dice.random() < 0.1 else None

        def model():
            nonlocal calls
            calls += 1
            if fault and calls == 2:
                self.strike(fault, runner)
                return f"{answer}/{fault}", 0
            return f"{answer}/", 0

        episode = await runner.run(self.task, model)
        self.retried.update(failure.cause for failure in episode.retried)
        right = (episode.grade, episode.tool_call_count, len(episode.turns)) == (answer == 42, 1, 2)
        self.outcomes["ungraded" if episode.failure else "right" if right else "WRONG"] += 1

    async def play_many(self, runner, count):
        left = iter(range(count))

        async def worker():
            for _ in left:
                await self.play(runner)

        await asyncio.gather(*(worker() for _ in range(IN_FLIGHT)))


def holdings(when, scratch):
    gc.collect()
    me = psutil.Process()
    folders = sum(1 for path in scratch.glob("*") if path.is_dir()) + sum(1 for p in scratch.glob("*/*") if p.is_dir())
    held = {"descriptors": me.num_fds(), "processes": len(me.children(recursive=True)), "folders": folders}
    print(f"{when}: {me.memory_info().rss / 2**20:.0f} MiB, {held}", flush=True)
    return held


async def main(episodes, folder):
    from harness_rl.rollout import EpisodeRunner, EpisodeSettings

    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.episodes import answer_task

    logging.disable(logging.CRITICAL)
    (scratch := folder / "tmp").mkdir()
    tempfile.tempdir = str(scratch)
    before = holdings("before", scratch)
    soak, started, cpu = Soak(answer_task(folder / "task")), time.monotonic(), time.process_time()
    async with EpisodeRunner(EpisodeSettings(harness="shell"), f"http://127.0.0.1:{soak.port}", "any") as runner:
        for _ in range(10):
            await soak.play_many(runner, episodes // 10)
            holdings(f"{soak.outcomes.total()} episodes", scratch)
    soak.stop_engine()
    after = holdings("after", scratch)
    print(f"faults: {dict(soak.injected)}\nplayed again: {dict(soak.retried)}\noutcomes: {dict(soak.outcomes)}")
    print(f"{time.monotonic() - started:.0f} s, of which {time.process_time() - cpu:.0f} CPU-seconds in this process")
    return int(soak.outcomes["WRONG"] > 0 or after != before)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as name:
            sys.exit(asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 5000, Path(name))))
