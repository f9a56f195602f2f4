"""A real Ray head and two nodes. test_cluster.py runs this in a network namespace of its own."""

import asyncio
import fcntl
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray

from harness_rl.rollout import EpisodeRunner, EpisodeSettings, default_concurrency, prepare
from harness_rl.rollout.cluster.nodes import living_nodes
from harness_rl.rollout.records import read_episode
from harness_rl.rollout.testing import ScriptedEngine, play_commands
from harness_rl.sandbox_prep.errors import InputError
from harness_rl.trainer.metrics import read_metrics
from support.episodes import SOLVE, answer_task
from support.training import finish, json_of, start, wait_until, write_project

HEAD = "127.0.0.1:6379"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def ray_start(*options):
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", *options]
    return psutil.Popen([*command, "--object-store-memory=100000000"], stdout=subprocess.PIPE)


def kill(node):
    for process in (node, *node.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def programs(node):
    names = []
    for process in node.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            names.append(process.name())
    return names


@pytest.fixture(scope="module")
def head():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    with pytest.raises(InputError, match="cannot join a cluster"):
        prepare(EpisodeSettings(ray=HEAD))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # short enough for Ray's sockets
        head = ray_start("--head", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={folder}")
        wait_until(lambda: "raylet" in programs(head), head)
        with pytest.raises(InputError, match="has a CPU"):
            prepare(EpisodeSettings(ray=HEAD))
        yield
        ray.shutdown()  # or it ends this process along with its head
        kill(head)


@pytest.fixture
def nodes(head):
    before, nodes = set(living_nodes(HEAD)), []
    for _ in range(2):  # in turn, since two that start at once on one machine choose the same socket
        nodes.append(ray_start(f"--address={HEAD}", "--num-cpus=1"))
        wait_until(lambda: len(set(living_nodes(HEAD)) - before) == len(nodes), nodes[-1])
    yield nodes
    for node in nodes:
        if node.poll() is None:
            kill(node)


async def test_episodes_spread_over_nodes_and_outlive_one(nodes, tmp_path):
    task, settings = answer_task(tmp_path / "task"), EpisodeSettings(harness="shell", ray=HEAD)
    assert default_concurrency(settings) == 16
    with ScriptedEngine(play_commands(["sleep 5", SOLVE])) as engine:
        async with EpisodeRunner(settings, engine.url, more_harnesses=["opencode"]) as runner:
            playing = []
            async with asyncio.timeout(180):
                while not all("sleep" in programs(node) for node in nodes):
                    playing.append(asyncio.create_task(runner.run(task)))
                    await asyncio.sleep(1)
            kill(nodes[0])
            episodes = [*await asyncio.gather(*playing), await runner.run(task, harness="opencode")]
        async with EpisodeRunner(EpisodeSettings(harness="shell"), engine.url) as runner:
            here = await runner.run(task)
    assert {episode.grade for episode in episodes} == {1}
    assert {failure.cause for episode in episodes for failure in episode.retried} == {"sandbox"}
    assert episodes[0].turns[0].prompt_ids == here.turns[0].prompt_ids
    assert [turn.sampled_ids for turn in episodes[0].turns] == [turn.sampled_ids for turn in here.turns]
    assert "bwrap" not in programs(nodes[1])


def test_training_and_evaluation_need_one_setting(nodes, tmp_path):
    project, run = write_project(tmp_path), tmp_path / "run"
    options = ["--recipe", "tiny.toml", "--out", run, "--steps", 5, "--set", "context_length=200"]
    trainer = start(project, "trainer", *options, "--set", f"ray={HEAD}")
    wait_until(lambda: read_metrics(run) and "bwrap" in programs(nodes[0]), trainer)
    assert "bwrap" not in programs(trainer)
    kill(nodes[0])
    finish(trainer)
    assert [row["step"] for row in read_metrics(run)] == [1, 2, 3, 4, 5]
    assert max(row.get("logprob_diff/mean", 0) for row in read_metrics(run)) < 1e-3
    assert not any(read_episode(path).failure for path in (run / "episodes").iterdir())
    result = json_of(project, "evaluator", "--run", run, "--n", 4, "--set", f"ray={HEAD}")
    assert (result["a"]["graded"], result["b"]["graded"]) == (4, 4)
