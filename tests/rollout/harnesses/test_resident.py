"""An OpenCode that is kept running must show the policy what a new one shows, and carry nothing between episodes."""

import asyncio
import re
import stat
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from harness_rl.rollout import EpisodeRunner, EpisodeSettings
from harness_rl.rollout.testing import Reply, ScriptedEngine, play_commands
from support.episodes import SOLVE, answer_task, in_order, play, tool_results
from support.processes import children, living


def bash(command, **more):
    return Reply(tool_calls=[{"name": "bash", "arguments": {"command": command, **more}}])


def servers():
    return children(named="opencode")


@asynccontextmanager
async def running(**settings):
    with ScriptedEngine(play_commands([])) as engine:
        async with EpisodeRunner(EpisodeSettings(**{"retries": 0} | settings), engine.url) as runner:
            yield engine, runner
    assert not living(servers())


async def test_the_policy_sees_what_a_new_opencode_shows(tmp_path):
    replies = [
        bash("mkdir -p deep/er; echo out; echo err >&2; exit 3"),
        bash("pwd", workdir="deep/er"),
        bash("pwd", workdir="/workdir/missing"),
        bash("seq 2000"),
        bash("wc -l < $(ls /tmp/.opencode/data/opencode/tool-output/*)"),
        bash("sleep 30", timeout=500),
        bash("printf '\\xff é'; echo \"unclosed"),
        Reply(tool_calls=[{"name": "bash", "arguments": "{broken"}]),
        bash(SOLVE),
        Reply("Done."),
    ]
    task, seen = answer_task(tmp_path / "task"), []
    for reuse in (True, False):
        episode, requests = await play(task, in_order(*replies), harness="opencode", reuse_harness=reuse)
        assert (episode.grade, episode.ending) == (1, "finished")
        texts = [re.sub(r"tool_\w+", "", message["content"] or "") for message in requests[-1]["messages"]]
        seen.append((texts, requests[-1]["tools"]))
    assert seen[0] == seen[1]
    assert tool_results(episode)[4] == "2000\n"


async def test_an_episode_finds_nothing_of_the_one_before(tmp_path, monkeypatch):
    (long := tmp_path / ("too long for a socket " * 6)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    task = answer_task(tmp_path / "task")
    leave = f"{SOLVE}; mkdir mine; touch /tmp/mark; export MARK=1; (sleep 300 >/dev/null 2>&1 &); seq 2000"
    look = "ls -A /workdir /tmp; echo $MARK; cat /proc/[0-9]*/comm | grep -E 'sleep|opencode'"
    async with running() as (engine, runner):
        looks = []
        for script in ([bash(look)], [bash(leave), bash("pwd", workdir="mine")], [bash(look)]):
            engine.script = in_order(*script, Reply("Done."))
            looks.append((await runner.run(task), servers()))
    (first, server), (second, _), (third, same_server) = looks
    assert len(server) == 1
    assert same_server == server
    assert (first.grade, second.grade, third.grade) == (0, 1, 0)
    assert third.turns[-1].prompt_ids == first.turns[-1].prompt_ids
    assert "opencode" not in tool_results(first)[0]


async def test_episodes_at_once_each_get_their_own_commands(tmp_path):
    tasks = [answer_task(tmp_path / name, name) for name in ("one", "two")]

    def script(request):
        name = request["messages"][1]["content"]
        return play_commands([f"echo {name} >>mine; sleep 1", "cat mine"])(request)

    async with running() as (engine, runner):
        engine.script = script
        episodes = await asyncio.gather(*map(runner.run, tasks))
    assert [tool_results(episode)[1] for episode in episodes] == ["one\n", "two\n"]


async def test_it_is_paused_only_while_the_model_samples(tmp_path):
    solve, seen = play_commands([SOLVE]), []

    def paused():
        (server,) = servers()
        return server.status() == psutil.STATUS_STOPPED

    def script(request):
        deadline = time.monotonic() + 10
        while not paused() and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(paused())
        return solve(request)

    async with running() as (engine, runner):
        engine.script = script
        assert (await runner.run(answer_task(tmp_path / "task"))).grade == 1
        assert seen == [True, True]
        assert not paused()


@pytest.mark.slow
async def test_one_that_died_or_was_cut_short_is_replaced(tmp_path):
    task = answer_task(tmp_path / "task")
    async with running(retries=1, time_limit=6) as (engine, runner):
        engine.script = play_commands([f"{SOLVE}; sleep 60"])
        late = await runner.run(task)
        engine.script = play_commands([SOLVE])
        after = await runner.run(task)
        (server,) = servers()
        server.kill()
        revived = await runner.run(task)
    assert (late.grade, late.ending) == (1, "time_limit")
    assert (after.grade, after.retried, after.tool_call_count) == (1, [], 1)
    assert (revived.grade, len(revived.retried), revived.tool_call_count) == (1, 1, 1)


def residents_files():
    (server,) = servers()
    root = Path(f"/proc/{server.pid}/root")
    folders = (root / name for name in ("", ".resident", "opt", "etc", "workdir", "usr/local/bin"))
    return {(path, stat.S_IFMT(path.lstat().st_mode)) for folder in folders for path in folder.iterdir()}


async def test_no_working_directory_changes_a_resident(tmp_path):
    task = answer_task(tmp_path / "task")
    places = [
        "/.resident/bash",
        "/.resident/socket/x",
        "/usr/local/bin/python3",
        "/etc/passwd",
        "/tmp/.opencode/config/opencode/opencode.json",
        "/workdir/.git",
        "/opt/mine",
    ]
    making = "; ".join(f"rm -f {place}; mkdir -p {place}" for place in places)
    deep = "/workdir" + "/a/b/up" * 30
    async with running() as (engine, runner):
        engine.script = play_commands([SOLVE])
        first = await runner.run(task)
        before = residents_files()
        visits = [bash("pwd", workdir=place) for place in ("a\0b", deep, *places)]
        engine.script = in_order(bash(f"{making}; mkdir -p a/b; ln -s ../.. a/b/up"), *visits, Reply("Done."))
        odd = await runner.run(task)
        assert residents_files() == before
        engine.script = play_commands([SOLVE])
        honest = await runner.run(task)
    assert (odd.grade, odd.ending, tool_results(odd)[-2:]) == (0, "finished", ["/workdir/.git\n", "/opt/mine\n"])
    assert (honest.grade, honest.turns[-1].prompt_ids) == (1, first.turns[-1].prompt_ids)


async def test_a_resident_that_cannot_run_commands_is_our_failure(tmp_path):
    task = answer_task(tmp_path / "task")
    async with running(retries=1) as (engine, runner):
        engine.script = play_commands([SOLVE])
        await runner.run(task)
        Path(f"/proc/{servers()[0].pid}/root/.resident/bash").unlink()
        episode = await runner.run(task)
        assert (episode.grade, [failure.cause for failure in episode.retried]) == (1, ["sandbox"])

        quotes = 'printf %s "' + "'" * 40_000 + '" | wc -c'
        engine.script = play_commands([quotes, "rm -rf /workdir", "echo hello"])
        counted, _, homeless = tool_results(await runner.run(task))
    assert counted == "40000\n"
    assert "No such file or directory: '/workdir'" in homeless
