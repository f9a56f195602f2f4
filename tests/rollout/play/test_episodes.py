"""Whose failure is it? The policy's are graded; ours are named, retried, and never a 0."""

import asyncio
import logging
import time
from dataclasses import replace
from itertools import pairwise

import pytest

from harness_rl.rollout import EpisodeRunner, EpisodeSettings
from harness_rl.rollout.harnesses.shell import Shell
from harness_rl.rollout.play import agent
from harness_rl.rollout.records.episodes import read_episode, write_episode
from harness_rl.rollout.testing import Reply, ScriptedEngine, play_commands
from harness_rl.sandbox_prep.local import LocalSandbox
from support.episodes import SOLVE, answer_task, in_order, play, tool_results
from support.processes import children, kill

DONE = Reply("Done.")


@pytest.fixture
def task(tmp_path):
    return answer_task(tmp_path / "task")


async def test_an_episode_holds_the_engines_own_tokens(task, tmp_path):
    episode, requests = await play(task, play_commands(["echo héllo", SOLVE]), temperature=0.7, max_output_tokens=99)
    assert (episode.grade, episode.ending, episode.failure) == (1, "finished", None)
    assert (episode.model_calls, episode.tool_call_count, episode.metadata) == (3, 2, {"difficulty": "easy"})
    assert tool_results(episode) == ["héllo\n", "(no output)"]
    assert episode.turns[-1].sampled_ids == [*b"Done.", 256]
    for turn, following in pairwise(episode.turns):
        held = turn.prompt_ids + turn.sampled_ids
        assert following.prompt_ids[: len(held)] == held
        assert (turn.loss_mask, turn.logprobs) == ([1] * len(turn.sampled_ids), [-0.25] * len(turn.sampled_ids))
    assert {(r["temperature"], r["top_p"], r["max_tokens"]) for r in requests} == {(0.7, 1.0, 99)}
    write_episode(tmp_path / "episode.json", episode)
    assert read_episode(tmp_path / "episode.json") == episode


@pytest.mark.parametrize("limits", [{"max_model_calls": 2}, {"engine_context": 3000}], ids=["budget", "context"])
async def test_an_episode_keeps_the_result_that_the_model_never_read(task, limits):
    episode, _ = await play(task, play_commands([SOLVE, "seq 5000"]), **limits)
    assert (episode.ending in ("budget", "context_full"), episode.answer) == (True, "42\n")
    [unread] = episode.unread
    assert unread["role"] == "tool" and unread["content"].startswith("1\n2\n") and len(unread["content"]) <= 4000


@pytest.mark.parametrize(
    ("command", "answer"),
    [("yes | head -c 9000 > answer.txt", "y\n" * 1000), ("ln -s /etc/passwd answer.txt", None), ("true", None)],
)
async def test_an_episode_keeps_its_answer_and_what_the_verifier_said(tmp_path, command, answer):
    script = "#!/bin/sh\nseq 9000; echo 'not 42'; echo 0 > /logs/verifier/reward.txt\n"
    episode, _ = await play(answer_task(tmp_path / "task", files={"tests/test.sh": script}), play_commands([command]))
    assert (episode.grade, episode.answer, episode.unread) == (0, answer, [])
    assert episode.verifier_output.endswith("9000\nnot 42\n") and len(episode.verifier_output) == 2000


async def test_the_time_spent_waiting_for_the_model_is_told_from_the_rest(task):
    commands = play_commands(["sleep 0.5"])
    episode, _ = await play(task, lambda request: replace(commands(request), delay=0.3))
    assert 0.6 <= episode.model_seconds <= episode.seconds - 0.5


async def test_each_call_is_salted_with_the_policy_version_of_its_moment(task):
    versions = iter(range(5, 9))
    episode, requests = await play(task, play_commands([SOLVE]), model=lambda: ("scripted", next(versions)))
    assert [turn.policy_version for turn in episode.turns] == [5, 6]
    assert [request["cache_salt"][-3:] for request in requests] == ["-v5", "-v6"]


async def test_a_server_without_token_ids_is_sent_nothing_unusual(task):
    episode, requests = await play(task, play_commands([SOLVE]), tokens=False)
    assert (episode.grade, episode.turns, episode.tool_call_count) == (1, [], 1)
    assert episode.sampled_tokens > 0
    assert not {"cache_salt", "return_token_ids", "logprobs", "top_k"} & set(requests[0])


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        (DONE, "finished"),
        (Reply("The answer is", finish_reason="length"), "cut_off"),
        (Reply('<tool_call>{"name": "bash", "argum'), "unparsed_call"),
        (Reply('{"name": "bash", "parameters": {"command": "grep \\d"}}'), "unparsed_call"),
        (Reply('{"name": "Ada", "rows": 3}'), "finished"),
    ],
)
async def test_no_answer_is_a_zero(task, reply, ending):
    episode, _ = await play(task, in_order(reply))
    assert (episode.grade, episode.ending, len(episode.turns)) == (0, ending, 1)


async def test_the_budget_ends_a_loop_and_the_work_so_far_is_graded(task):
    episode, requests = await play(task, in_order(Reply(commands=[SOLVE, "true"])), max_model_calls=3)
    assert (episode.grade, episode.ending, len(requests), episode.tool_call_count) == (1, "budget", 3, 6)


@pytest.mark.parametrize(
    "arguments", ["{", "[]", '{"command": 3}', '{"command": "a\\u0000"}', '{"command": "\\ud800"}']
)
async def test_a_malformed_call_is_the_policys_fault(task, arguments):
    episode, _ = await play(task, in_order(Reply(tool_calls=[{"name": "bash", "arguments": arguments}]), DONE))
    assert episode.grade == 0
    assert tool_results(episode)[0].startswith("bash takes one argument")


async def test_tool_output_is_capped(task):
    episode, _ = await play(task, play_commands(["yes é | head -c 100000"]), max_tool_output_bytes=100)
    assert tool_results(episode) == ["é\n" * 14 + "\n[output cut: 99939 bytes left out]\n" + "é\n" * 6 + "\ufffd"]


async def test_an_answer_written_after_the_time_limit_does_not_count(task):
    episode, _ = await play(task, play_commands([f"sleep 5; {SOLVE}"]), time_limit=0.3)
    assert (episode.grade, episode.ending) == (0, "time_limit")


async def test_waiting_for_the_model_costs_no_time(task):
    episode, _ = await play(task, in_order(Reply(commands=[SOLVE], delay=2.5), DONE), time_limit=2)
    assert (episode.grade, episode.ending) == (1, "finished")


async def test_a_full_context_ends_the_episode_and_it_is_graded(task):
    episode, _ = await play(task, play_commands([SOLVE, "seq 500"]), engine_context=600)
    assert (episode.grade, episode.ending, len(episode.turns)) == (1, "context_full", 2)


async def test_a_reply_gets_the_room_that_is_left_where_its_whole_cap_would_not_fit(task):
    def strict(request):
        refusal = Reply("This model's maximum context length is 600 tokens.", status=400)
        return refusal if "max_tokens" in request else play_commands([SOLVE])(request)

    episode, _ = await play(task, strict)
    assert (episode.grade, episode.ending) == (1, "finished")


async def test_a_first_prompt_that_cannot_fit_is_a_fault_of_the_settings(task):
    episode, _ = await play(task, in_order(DONE), engine_context=20)
    assert episode.grade is None
    assert "raise context_length" in episode.failure.detail


async def test_passing_faults_of_the_engine_cost_no_budget(task, caplog):
    faults = Reply(drop=True), Reply(status=500), Reply(status=429, headers={"Retry-After": "1.5"})
    started = time.monotonic()
    episode, _ = await play(task, in_order(*faults, Reply(commands=[SOLVE]), DONE), patience=30, max_model_calls=2)
    assert (episode.grade, episode.ending, episode.retried) == (1, "finished", [])
    assert "trying again in 1.5 s" in caplog.text
    assert time.monotonic() - started > 1.5


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(Reply(drop=True), "engine"), (Reply(status=401), "engine"), (Reply("Done.", corrupt=True), "capture")],
)
async def test_our_fault_leaves_no_grade_even_with_the_right_answer_on_disk(task, fault, cause):
    episode, _ = await play(task, in_order(Reply(commands=[SOLVE]), fault))
    assert (episode.grade, episode.ending, episode.failure.cause) == (None, None, cause)


async def test_our_fault_is_retried_in_a_fresh_sandbox(task):
    script = in_order(Reply(commands=[SOLVE]), Reply(drop=True), DONE)
    episode, _ = await play(task, script, retries=1)
    assert (episode.grade, [failure.cause for failure in episode.retried]) == (0, ["engine"])


async def test_an_unloaded_adapter_is_stale_and_not_retried(task):
    episode, _ = await play(task, in_order(DONE), model=lambda: ("policy-v1", 1), retries=2)
    assert (episode.grade, episode.failure.cause, episode.retried) == (None, "stale", [])


async def test_a_sandbox_that_does_not_start_gives_no_grade(task, monkeypatch):
    async def start(self, force_build):
        raise OSError("no space left")

    monkeypatch.setattr(LocalSandbox, "start", start)
    episode, requests = await play(task, play_commands([SOLVE]))
    assert (episode.grade, episode.failure.cause, requests) == (None, "sandbox", [])
    assert "no space left" in episode.failure.detail


@pytest.mark.parametrize("harm", [lambda proxy: proxy._serving.cancel(), lambda proxy: proxy._path.unlink()])
async def test_a_dead_proxy_is_restarted_and_its_episodes_are_played_again(task, harm):
    with ScriptedEngine(in_order(Reply(commands=[SOLVE], delay=30), Reply(commands=[SOLVE]), DONE)) as engine:
        async with EpisodeRunner(EpisodeSettings(harness="shell"), engine.url) as runner:
            playing = asyncio.create_task(runner.run(task))
            while not engine.requests:
                await asyncio.sleep(0.02)
            harm(runner._player.proxy)
            episode = await playing
    assert (episode.grade, episode.tool_call_count, episode.retried[0].cause) == (1, 1, "proxy")


async def test_a_killed_sandbox_is_not_a_wrong_answer(task):
    def script(request):
        if len(request["messages"]) > 2:
            return DONE
        kill(children(named="bwrap", recursive=False))
        return Reply(commands=[SOLVE], delay=0.2)

    episode, _ = await play(task, script)
    assert (episode.grade, episode.failure.cause) == (None, "sandbox")


async def test_concurrent_and_cancelled_episodes_stay_apart_and_leave_nothing(tmp_path, caplog):
    tasks = [answer_task(tmp_path / f"t{number}", f"echo {number} > answer.txt") for number in (40, 41, 42, 43)]
    endless = answer_task(tmp_path / "endless", "sleep 600")
    before = set(children())
    with ScriptedEngine(lambda request: play_commands([request["messages"][1]["content"]])(request)) as engine:
        async with EpisodeRunner(EpisodeSettings(harness="shell"), engine.url) as runner:
            await runner.run(tasks[0])
            loggers = len(logging.Logger.manager.loggerDict)
            abandoned = asyncio.create_task(runner.run(endless))
            episodes = await asyncio.gather(*map(runner.run, tasks))
            abandoned.cancel()
            await asyncio.gather(abandoned, return_exceptions=True)
    assert [episode.grade for episode in episodes] == [0, 0, 1, 0]
    assert len(logging.Logger.manager.loggerDict) == loggers
    assert [record for record in caplog.records if record.exc_info] == []
    assert set(children(named="bwrap")) <= before


async def test_a_harness_that_never_calls_the_model_meets_a_deadline(task, monkeypatch):
    monkeypatch.setattr(agent, "FIRST_CALL_SECONDS", 0.3)
    monkeypatch.setattr(Shell, "solve", lambda _, instruction, sandbox: sandbox.exec("sleep 600"))
    episode, _ = await play(task, in_order(DONE))
    assert (episode.grade, episode.failure.cause) == (None, "harness")
    assert "still silent" in episode.failure.detail
