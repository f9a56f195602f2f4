"""Harbor's Terminus-2 and a real tmux in the real sandbox, against a scripted engine."""

import json
from itertools import pairwise

import pytest

from harness_rl.rollout import EpisodeSettings
from harness_rl.rollout.testing import Reply, keystrokes
from harness_rl.sandbox_prep import Task
from harness_rl.trainer.warm_start.demonstrations import exemplary, harness_frame, play_solutions
from support.episodes import SOLVE, answer_task, extends, in_order, play
from support.images import IN_DEBIAN, image_cache, with_images
from support.sandbox import write_task

__all__ = ["image_cache", "with_images"]

DONE = keystrokes(complete=True)


async def terminus(tmp_path, script, instruction="Write the answer.", **settings):
    settings = {"harness": "terminus-2", "context_length": 100_000} | settings
    return await play(answer_task(tmp_path / "task", instruction), script, **settings)


def text(ids):
    return bytes(token for token in ids if token < 256).decode()


async def test_it_solves_a_task_and_is_captured_as_one_sequence(tmp_path):
    awkward = 'Say "hi" to $HOME and {instruction}.'
    first = keystrokes("n=$((6 * 111))", "echo $n; seq 100000 101500")
    first = Reply(first.text, reasoning="First I look.", token_ids=[*b"as it was sampled", 256])
    script = in_order(first, Reply("No JSON here."), keystrokes(SOLVE, complete=True), DONE)
    episode, requests = await terminus(tmp_path, script, awkward, temperature=0.9)
    assert (episode.failure, episode.grade, episode.ending) == (None, 1, "finished")
    assert (episode.model_calls, episode.tool_call_count, episode.forks) == (4, 3, 0)
    opening, _, result, _, complaint, _, confirmation, _ = (message["content"] for message in episode.transcript)
    assert opening.startswith("You are an AI assistant tasked with") and awkward in opening
    assert opening.rstrip().endswith("#")
    assert "666" in result and "101500" in result and 3900 < len(result.encode()) <= 4000
    assert "parsing errors" in complaint and "Are you sure" in confirmation
    assert result in (prompt := text(episode.turns[-1].prompt_ids)) and "as it was sampled" in prompt
    assert [set(turn.loss_mask) for turn in episode.turns] == [{1}] * 4
    assert all(extends(*pair) for pair in pairwise(episode.turns))
    assert {request["temperature"] for request in requests} == {0.9}


@pytest.mark.parametrize(
    ("then", "settings", "ending", "calls"),
    [
        (keystrokes("true"), {"max_model_calls": 3}, "budget", 3),
        (Reply(keystrokes("rm answer.txt").text, finish_reason="length"), {"max_model_calls": 3}, "budget", 1),
        (keystrokes("seq 1000"), {"engine_context": 6000}, "context_full", 2),
        (keystrokes("sleep 60", seconds=60), {"time_limit": 3}, "time_limit", 2),
        (keystrokes("exit"), {}, "finished", 2),
        (keystrokes("exit", "true"), {}, "harness_crashed", 3),
    ],
    ids=["budget", "cut off", "context", "time", "closed", "typed into a closed terminal"],
)
async def test_however_it_ends_the_work_is_graded(tmp_path, then, settings, ending, calls):
    episode, requests = await terminus(tmp_path, in_order(keystrokes(SOLVE), then), **settings)
    assert (episode.failure, episode.grade, episode.ending, episode.tool_call_count) == (None, 1, ending, calls)
    assert len(requests) == settings.get("max_model_calls", 2)
    assert episode.forks == 0


@pytest.mark.parametrize("compaction", [False, True])
async def test_it_summarises_only_under_compaction(tmp_path, compaction):
    work = in_order(keystrokes("seq 1000"), keystrokes("clear"), keystrokes(SOLVE, complete=True), DONE)

    def script(request):
        asked = request["messages"][-1]["content"]
        summarising = any(words in asked for words in ("comprehensive summary", "several questions", "a few questions"))
        return Reply(f"So far I have counted. {keystrokes('not run').text}") if summarising else work(request)

    settings = {"compaction": compaction, "context_length": 14_000, "max_model_calls": 4}
    episode, requests = await terminus(tmp_path, script, **settings)
    assert (episode.grade, episode.ending, episode.model_calls, episode.tool_call_count) == (1, "finished", 4, 3)
    assert [any(turn.loss_mask) for turn in episode.turns] == [True, True, *[False] * 3 * compaction, True, True]
    assert ("So far I have counted." in str(requests[-1]["messages"])) == compaction
    assert episode.forks == compaction


@pytest.mark.slow
async def test_it_starts_a_service_in_an_image_that_has_no_tmux(with_images, tmp_path):
    test = "#!/bin/bash\n(: </dev/tcp/127.0.0.1/8080); echo $((1 - $?)) >/logs/verifier/reward.txt\n"
    toml = "[metadata]\nservice_ports = [8080]\n"
    task = Task("task", write_task(tmp_path / "task", base=IN_DEBIAN, toml=toml, files={"tests/test.sh": test}), "Go.")
    start = in_order(keystrokes("python3 -m http.server 8080 --bind 127.0.0.1"), keystrokes(""))

    def script(request):
        return DONE if "Serving HTTP" in str(request["messages"]) else start(request)

    episode, _ = await play(task, script, harness="terminus-2")
    assert (episode.failure, episode.grade, episode.ending) == (None, 1, "finished")


async def test_a_warm_start_is_shown_solutions_in_its_format(tmp_path):
    task = answer_task(tmp_path / "task")
    settings = EpisodeSettings(harness="terminus-2")
    (episode,) = await play_solutions([task], settings)
    frame = await harness_frame(task, settings)
    assert exemplary(episode) and frame.offers_the_tools_of(episode.transcript)
    shown = frame.around(episode.transcript)
    assert (shown.tools, shown.messages[0]["role"]) == ([], "user")
    assert json.loads(shown.messages[1]["content"])["commands"][0]["keystrokes"] == "echo 42 > /workdir/answer.txt\n"
