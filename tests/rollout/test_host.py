"""The library leaves the program that uses it alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness_rl.common.telemetry import _QUIET
from harness_rl.rollout.testing import ScriptedEngine, play_commands

PROGRAM = """
import asyncio, os, pathlib, sys
before = dict(os.environ)
import harness_rl.rollout
harness_rl.rollout.default_concurrency(harness_rl.rollout.EpisodeSettings(harness_profile="stock"))
assert not {"harbor", "openenv", "torch"} & sys.modules.keys()
from harness_rl.rollout.testing import play_commands
from harness_rl.sandbox_prep.local import IMPORT_PATH
from support.episodes import SOLVE, answer_task, play

async def main():
    task, loop = answer_task(pathlib.Path(sys.argv[1])), asyncio.get_running_loop()
    await asyncio.to_thread(int)
    executor = loop._default_executor
    for sandbox in ("local", IMPORT_PATH):
        episode, _ = await play(task, play_commands([SOLVE]), sandbox=sandbox)
        assert episode.grade == 1, episode.failure
    assert loop._default_executor is executor

asyncio.run(main())
assert dict(os.environ) == before, os.environ.items() ^ before.items()
# These would call home, now that no variable tells them not to.
assert not {"litellm", "harbor.telemetry"} & sys.modules.keys()

harness_rl.rollout.prepare(harness_rl.rollout.EpisodeSettings(harness="terminus-2"))
assert dict(os.environ) == before, os.environ.items() ^ before.items()
assert sys.modules["litellm.litellm_core_utils.get_model_cost_map"].get_model_cost_map_source_info()["is_env_forced"]
"""


@pytest.mark.slow
def test_playing_changes_neither_the_environment_nor_the_executor(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name not in _QUIET}
    command, tests = [sys.executable, "-c", PROGRAM, tmp_path / "task"], Path(__file__).parents[1]
    with ScriptedEngine(play_commands([])) as dead_end:  # for a library that did try to call home
        variables |= dict.fromkeys(("HTTPS_PROXY", "https_proxy"), dead_end.url)
        done = subprocess.run(command, env=variables, cwd=tests, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
