"""What an episode costs against a scripted engine, beside OpenEnv's `run_rollout` on the same sandbox.

    uv run python benchmarks/episodes.py [--long | --most]

Each episode solves a starter task with one command, or with `--long` first runs 30 that print 1,000 bytes each.
`--most` gives the most episodes a second of this machine, once every episode in flight has its harness running.
CPU time is the whole machine's, so keep it otherwise idle.
The baseline is Harbor's OpenCode agent, changed only as far as it must be to run offline with the lean profile.
"""

import argparse
import asyncio
import gc
import json
import shlex
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import psutil
import uvicorn

from harness_rl.common.telemetry import switch_off_telemetry
from harness_rl.rollout import EpisodeRunner, EpisodeSettings, default_concurrency, default_processes
from harness_rl.rollout.harnesses import opencode
from harness_rl.rollout.play.capacity import harness_programs
from harness_rl.rollout.records import read_episode, write_episode
from harness_rl.rollout.testing import ScriptedEngine, play_commands
from harness_rl.sandbox_prep import load_tasks, solution_commands
from harness_rl.sandbox_prep.local import IMPORT_PATH

# isort: split
# After ours, which switch off their telemetry.
from harbor.agents.installed.opencode import OpenCode
from harbor.models.trial.config import EnvironmentConfig
from openenv.core.harness.capture.server import create_app
from openenv.harbor import rollout

OFFLINE = {name: "1" for name in opencode.ENVIRONMENT if name.startswith(("OPENCODE_DISABLE_", "OPENCODE_PURE"))}
PROXY_URL = "http://127.0.0.1:8000"
LONG = {"max_model_calls": 32, "context_length": 65536}
STEADY_SECONDS = 15


def busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


async def measure(name, play, count, in_flight):
    left = iter(range(count))

    async def worker():
        for _ in left:
            assert await play() == 1

    assert await play() == 1
    cpu, wall = busy_seconds(), time.monotonic()
    await asyncio.gather(*(worker() for _ in range(in_flight)))
    cpu, wall = busy_seconds() - cpu, time.monotonic() - wall
    print(f"{name}, {count} episodes, {in_flight} in flight: {cpu / count:.2f} CPU-s each, {count / wall:.2f} a second")


async def ours(name, task, engine, *size, **settings):
    async def play():
        return (await runner.run(task)).grade

    async with EpisodeRunner(EpisodeSettings(retries=0, **settings), engine.url) as runner:
        await measure(f"ours, {name}", play, *size)


@contextmanager
def stock_opencode(settings, socket):
    """While this lasts, `run_rollout` plays offline in the local sandbox, whose `PROXY_URL` leads to `socket`."""
    build, config = rollout.build_trial_config, opencode.opencode_config(settings, "", "")
    profile = {key: config[key] for key in config.keys() - {"model", "provider", "enabled_providers"}}
    if settings.max_tool_output_bytes:  # which in ours is the proxy's work
        profile["tool_output"] = {"max_bytes": settings.max_tool_output_bytes}
    sandbox = {"model_socket": str(socket), "read_only": harness_programs(settings), "harness_memory_mb": 1024}

    def on_our_sandbox(**options):
        trial = build(**options)
        trial.environment = EnvironmentConfig(import_path=IMPORT_PATH, kwargs=sandbox | settings.network.as_options())
        trial.agent.env |= OFFLINE
        trial.agent.kwargs["opencode_config"] |= profile
        return trial

    async def install(_, sandbox):
        lock, home = shlex.quote(json.dumps(opencode._PLUGIN_LOCK)), "~/.config/opencode"
        await sandbox.exec(f"mkdir -p {home}/node_modules; echo {lock} >{home}/package-lock.json")

    with (
        mock.patch.object(rollout, "build_trial_config", on_our_sandbox),
        mock.patch.object(OpenCode, "install", install),
        mock.patch.object(OpenCode, "get_version_command", lambda _: None),  # which would start OpenCode once more
    ):
        yield


async def theirs(task, engine, folder, *size):
    async def play():
        result = await rollout.run_rollout(
            task_dir=task.path,
            harness="opencode",
            sandbox="docker",
            registry=app.state.registry,
            intercept_url=PROXY_URL,
            model=engine.model,
            trials_dir=folder,
            sampling={"temperature": 1.0},
        )
        assert result.ok, result
        return result.reward

    app = create_app(llm_url=engine.url, model=engine.model)
    server = uvicorn.Server(uvicorn.Config(app, uds=str(folder / "proxy"), log_level="critical"))
    serving = asyncio.create_task(server.serve())
    with stock_opencode(EpisodeSettings(), folder / "proxy"):
        await measure("OpenEnv and Harbor, opencode", play, *size)
    server.should_exit = True
    await serving


async def short_episodes(task, folder):
    with ScriptedEngine(play_commands(solution_commands(task))) as engine:
        await theirs(task, engine, folder, 8, 4)
        await ours("opencode started for each", task, engine, 8, 4, reuse_harness=False)
        await ours("opencode kept running", task, engine, 80, 4)
        await ours("shell", task, engine, 80, 8, harness="shell")
        await ours("shell", task, engine, 200, 200, harness="shell")


async def most_episodes(task, _):
    """With the processes of training and evaluation, and then in this process alone."""
    with ScriptedEngine(play_commands(solution_commands(task))) as engine:
        for spread, harness in product((True, False), ("shell", "opencode")):
            settings = EpisodeSettings(harness=harness, retries=0)
            in_flight = default_concurrency(settings)
            processes = default_processes(settings, in_flight) if spread else 0
            async with EpisodeRunner(settings, engine.url, processes=processes) as runner:
                rate, cpu = await steady_rate(partial(runner.run, task), in_flight)
            place = f"{processes} further processes, {in_flight} in flight"
            print(f"{harness}, {place}: {cpu:.2f} CPU-s each, {rate:.2f} a second", flush=True)


async def steady_rate(play, in_flight):
    """Episodes a second, and CPU-seconds for each. Each worker's first episode is not timed."""
    ended, warm = [], asyncio.Barrier(in_flight)

    async def worker():
        assert (await play()).grade == 1
        await warm.wait()
        began, cpu = time.monotonic(), busy_seconds()
        while time.monotonic() < began + STEADY_SECONDS:
            ended.append((await play()).grade)
        return began, cpu

    began, cpu = min(await asyncio.gather(*(worker() for _ in range(in_flight))))
    assert set(ended) == {1}
    return len(ended) / (time.monotonic() - began), (busy_seconds() - cpu) / len(ended)


async def long_episodes(task, folder):
    """One at a time, so that the start of the OpenCode that is kept running is not counted."""
    solution = solution_commands(task)
    padding = [f"seq {1000 + turn} {1200 + turn}" for turn in range(LONG["max_model_calls"] - 1 - len(solution))]
    with ScriptedEngine(play_commands([*padding, *solution])) as engine:
        await theirs(task, engine, folder, 3, 1)
        await ours("opencode started for each", task, engine, 3, 1, reuse_harness=False, **LONG)
        await ours("opencode kept running", task, engine, 6, 1, **LONG)
        await ours("shell", task, engine, 6, 1, harness="shell", **LONG)
        async with EpisodeRunner(EpisodeSettings(harness="shell", **LONG), engine.url) as runner:
            show_size(await runner.run(task), folder / "episode.json")


def show_size(episode, path):
    write_episode(path, episode)
    tracemalloc.start()
    episode = read_episode(path)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tokens = len(episode.turns[-1].prompt_ids) + len(episode.turns[-1].sampled_ids)
    print(
        f"An episode of {len(episode.turns)} turns and {tokens:,} tokens: {path.stat().st_size / 1e6:.2f} MB on disk, "
        f"{held / 1e6:.2f} MB in memory, and {len(episode.model_dump_json()) / 1e6:.2f} MB with each prompt written out"
    )


if __name__ == "__main__":
    switch_off_telemetry()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--long", action="store_true", help="play episodes of 32 turns, and give the size of one")
    parser.add_argument("--most", action="store_true", help="use the whole machine")
    arguments = parser.parse_args()
    benchmark = long_episodes if arguments.long else most_episodes if arguments.most else short_episodes
    task = next(task for task in load_tasks("starter:train").tasks if not task.metadata["needs_look"])
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(benchmark(task, Path(name)))
