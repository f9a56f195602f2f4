"""`evaluator` on real sandboxes, Harbor trials and the capture proxy, with a scripted policy."""

import json
import os
import signal
import time
from collections import Counter

import pytest

from harness_rl.evaluator.running import play
from harness_rl.evaluator.running.policies import from_name
from harness_rl.evaluator.running.servers import Servers
from harness_rl.rollout.records import RunRecord
from harness_rl.rollout.records.validation import Validation
from harness_rl.rollout.testing import Reply
from support.evaluations import evaluator, start_evaluator, write_run, write_tasks


def test_with_no_run_it_says_what_to_do(sets):
    done = evaluator()
    assert done.code == 2 and "`trainer`" in done.err and "--model" in done.err


def test_two_evaluations_can_serve_the_same_weights_from_one_server(run, pupil, tmp_path):
    policy, log = from_name(str(run / "checkpoints/checkpoint-6"), None), tmp_path / "log"
    with Servers([policy], None, pupil.url) as one, Servers([policy], None, pupil.url) as two:
        with one.serve(policy, log) as longer:
            with two.serve(policy, log):
                assert len(pupil.adapters) == 2
            assert list(pupil.adapters) == [longer.model]
        assert not pupil.adapters


def test_start_against_final_on_the_latest_run_and_no_episode_twice(run, sets, pupil):
    os.utime(write_run(run.with_name("older"), sets) / "run.json", (0, 0))
    assert evaluator("--server", pupil.url, "--n", 2).code == 0
    assert len(pupil.played) == 4

    done = evaluator("--server", pupil.url, "--n", 250, "--json")
    assert sorted(pupil.played) == [(step, task) for step in (0, 6) for task in range(8)]
    assert [step for step, _ in pupil.played[4:]] == [0] * 6 + [6] * 6
    result = done.json
    assert (done.code, result["a"]["pass_rate"], result["b"]["pass_rate"]) == (0, 1 / 8, 7 / 8)
    assert (result["paired"]["gained"], result["paired"]["p_value"], result["verdict"]) == (6, 1 / 32, "better")
    assert {(g["by"], g["value"]): g["difference"] for g in result["groups"] if g["by"] != "difficulty"} == {
        (by, value): 0.75 for by in ("kind", "table") for value in ("seen", "unseen")
    }
    assert "--n 250 is more than the 8 tasks" in result["notes"][0]

    # With nothing missing, no server is needed.
    again = evaluator("--n", 2, "--json")
    assert (again.code, again.json["a"]["planned"]) == (0, 2)
    stored = evaluator("compare", run / "eval/checkpoint-0", run / "eval/checkpoint-6", "--json").json
    assert stored["paired"] == result["paired"]
    assert "checkpoint-6 is better than checkpoint-0: +75.0 points" in evaluator().out

    # A look at a second checkpoint reuses the baseline, and counts against the verdict on the first.
    evaluator("--server", pupil.url, "--checkpoint", 2, "--n", 1)
    assert len(pupil.played) == 17
    later = evaluator("--json").json
    assert (later["paired"]["comparisons"], later["verdict"]) == (2, "inconclusive")
    summary = json.loads((run / "eval/summary.json").read_text())
    assert [point["step"] for point in summary["curves"][0]["points"]] == [0, 2, 6]


def test_what_would_mix_two_evaluations_is_refused_before_anything_is_played(run, sets, pupil):
    flags = ["--server", pupil.url, "--n", 1]
    evaluator(*flags)
    refused = evaluator(*flags, "--set", "temperature=0.5")
    assert refused.code == 2 and "temperature was 1.0 and is now 0.5" in refused.err and "--out" in refused.err
    assert evaluator(*flags, "--set", "retries=1").code == 0
    (run / "checkpoints/checkpoint-6/adapter_model.safetensors").write_text("trained again")
    assert "weights was" in evaluator("--server", pupil.url, "--n", 2).err
    (sets["test"] / "task-00/instruction.md").write_text("An easier question.")
    assert "has changed since this run began" in evaluator(*flags).err
    assert len(pupil.played) == 2


def test_a_model_brings_its_runs_settings_or_else_its_own_template(run, sets, pupil):
    inside = evaluator("--model", run / "checkpoints/checkpoint-2", "--server", pupil.url, "--n", 1)
    assert inside.code == 0 and f"1 task of {sets['test']}, 1 attempt each, under shell" in inside.out

    exported = (run / "checkpoints/checkpoint-6").rename("exported-6")
    (exported / "chat_template.jinja").write_text("{{ messages }}")
    flags = ["--model", exported, "--server", pupil.url, "--n", 1, "--tasks", sets["test"], "--harness", "shell"]
    assert evaluator(*flags).code == 0
    (exported / "chat_template.jinja").write_text("{{ messages | reverse }}")
    assert "chat_template was a file with digest" in evaluator(*flags).err


def test_an_export_is_played_within_the_limits_that_it_was_trained_with(run, sets, pupil):
    exported = (run / "checkpoints/checkpoint-6").rename("exported-6")
    limits = {"format": 1, "max_output_tokens": 77, "max_model_calls": 3, "harness": "strangers_code:Agent"}
    (exported / "harness_rl.json").write_text(json.dumps(limits))
    flags = ["--model", exported, "--server", pupil.url, "--n", 1, "--tasks", sets["test"], "--set", "harness=shell"]
    done = evaluator(*flags, "--set", "max_model_calls=5")
    assert done.code == 0 and pupil.requests[-1]["max_tokens"] == 77
    assert "max_model_calls is 5 here and was 3 in training" in done.out
    assert "harness is shell here and was strangers_code:Agent" in done.out
    assert from_name(str(exported), None).usual.harness == "opencode"


def test_a_setting_unlike_trainings_is_used_and_reported(run, pupil):
    flags = ["--server", pupil.url, "--checkpoint", "start", "--n", 1, "--attempts", 2, "--out", "other"]
    done = evaluator(*flags, "--set", "max_output_tokens=99")
    assert "max_output_tokens is 99 here and was 1024 in training" in done.out and "pass@2" in done.out
    assert pupil.requests[-1]["max_tokens"] == 99 and not (run / "eval").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--checkpoint 7", "its steps are 0, 2, 6"),
        ("--n 0", "--n must be at least 1"),
        ("--set temprature=1", 'did you mean "temperature"?'),
        ("--set temperature=hot", "temperature: it should be a valid number"),
        ("--harness nonsense", 'no harness is named "nonsense"'),
        ("--model runs/demo", "use --run"),
        ("--model ./absent", "not a folder"),
        ("--run runs/absent", "not a folder"),
        ("--url 127.0.0.1:1", "http://"),
        ("--url http://me:secret@127.0.0.1:1", "no login"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing(run, flags, message):
    done = evaluator(*flags.split())
    assert done.code == 2 and message in done.err and "secret" not in done.err
    assert not (run / "eval").exists()


def test_ungraded_episodes_give_no_score_and_are_played_again(run, pupil, monkeypatch):
    monkeypatch.setattr(play, "GIVE_UP_AFTER", 2)
    flags = ["--server", pupil.url, "--checkpoint", 0, "--n", 4, "--concurrency", 1, "--json"]
    pupil.trouble = lambda task: Reply("No.", status=403) if len(pupil.played) > 1 else None
    done = evaluator(*flags)
    assert (done.code, done.json["a"]["pass_rate"], done.json["a"]["failed"]) == (3, None, {"engine": 2, "not run": 1})
    pupil.trouble = lambda task: None
    done = evaluator(*flags)
    assert (done.code, done.json["a"]["graded"], len(pupil.played)) == (0, 4, 6)


def test_wrong_answers_that_stop_the_verifier_score_exactly_the_first_tries(tmp_path, sets, pupil):
    """No task has a solution, and doing nothing stops the verifier too. Only the last one to be played is right."""
    tasks = write_tasks(tmp_path / "strict", 4)
    for script in tasks.glob("*/tests/test.sh"):
        script.write_text('#!/bin/bash\nset -e\n[ "$(cat answer.txt)" = 42 ]\necho 1 > /logs/verifier/reward.txt\n')
    pupil.trouble = lambda _: Reply(commands=[f"echo {42 if len(pupil.played) >= 4 else 41} > answer.txt"])
    flags = ["--url", pupil.url, "--model", "scripted", "--tasks", tasks, "--harness", "shell", "--concurrency", 1]
    unproven = evaluator(*flags, "--n", 1, "--json")
    assert unproven.json["a"]["failed"] == {"unproven_verifier": 1} and "episodes again" not in unproven.err
    score = evaluator(*flags, "--json").json["a"]
    assert (score["pass_rate"], score["unsolved"], score["played_again"]) == (1 / 4, {"verifier_failed": 3}, {})
    assert "3 (verifier_failed)" in evaluator(*flags).out
    assert len(pupil.played) == 4


def test_the_key_of_a_url_reaches_the_server_and_no_file(tmp_path, sets, pupil, monkeypatch):
    from harness_rl.rollout.testing import _Handler

    key, sent, answer = "sk-made-up-for-this-test", set(), _Handler.do_POST
    monkeypatch.setenv("MY_KEY", key)
    monkeypatch.setattr(_Handler, "do_POST", lambda self: (sent.add(self.headers["Authorization"]), answer(self)))
    pupil.trouble = lambda task: Reply(f"Bad key {key}", status=401) if task else None
    flags = ["--tasks", sets["validation"], "--harness", "shell", "--set", "retries=0", "--json"]
    done = evaluator("--url", f"{pupil.url}/v1", "--api-key-env", "MY_KEY", *flags)
    assert (done.json["a"]["name"], done.json["a"]["graded"], done.json["b"]) == ("scripted", 1, None)
    assert sent == {f"Bearer {key}"} and not pupil.requests[0].get("return_token_ids")
    written = "".join(path.read_text() for path in (tmp_path / "runs").rglob("*") if path.is_file())
    assert "Bad key" in written and key not in written + done.out + done.err


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_an_evaluation_killed_halfway_ends_with_each_episode_once(run, pupil, stop):
    flags = ["--server", pupil.url, "--checkpoint", "start", "--n", 3, "--attempts", 2, "--concurrency", 2]
    episodes = run / "eval/checkpoint-0/episodes"
    pupil.trouble = lambda task: Reply(delay=600) if len(pupil.played) > 3 else None
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as for a command that a script starts in the background
    with start_evaluator(*flags) as process:
        signal.signal(signal.SIGINT, usual)
        try:
            while len(pupil.played) < 5:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            assert "another evaluator" in evaluator(*flags).err
        finally:
            process.send_signal(stop)
        _, said = process.communicate(timeout=60)
    assert process.returncode == (130 if stop == signal.SIGTERM else -stop) and "Traceback" not in said
    before = {path: path.read_bytes() for path in episodes.glob("*.json")}
    assert len(before) == 3

    pupil.trouble = lambda task: None
    score = evaluator(*flags, "--json").json["a"]
    assert (score["planned"], score["graded"], len(pupil.played)) == (6, 6, 8)
    assert all(path.read_bytes() == content for path, content in before.items())
    saved = Counter((e["task"], e["attempt"]) for e in (json.loads(p.read_text()) for p in episodes.iterdir()))
    assert list(saved.values()) == [1] * 6


def test_an_abandoned_larger_request_does_not_spoil_the_folder(run, pupil):
    flags = ["--checkpoint", "start", "--n", 1]
    evaluator("--server", pupil.url, *flags)
    assert evaluator("--server", f"{pupil.url}/wrong", *flags, "--attempts", 8).code == 2
    evaluator(*flags)
    assert evaluator("compare", *[run / "eval/checkpoint-0"] * 2, "--json").json["a"]["planned"] == 1


def test_several_harnesses_are_kept_and_reported_apart(run, pupil):
    flags = ["--server", pupil.url, "--checkpoint", "start", "--n", 1, "--json"]
    done = evaluator(*flags, "--harness", "shell", "--harness", "opencode").json
    assert [(s["name"], s["graded"]) for s in done["scores"]] == [
        (f"checkpoint-0 ({h})", 1) for h in ("shell", "opencode")
    ]
    assert "harness is opencode here and was shell in training." in done["notes"]
    [played] = (run / "eval/checkpoint-0.opencode/episodes").iterdir()
    assert json.loads(played.read_text())["harness"] == "opencode"


def test_the_published_settings_are_played_apart_from_the_runs_own(run, sets, pupil):
    flags = ["--server", pupil.url, "--n", 1, "--checkpoint", "start", "--json"]
    assert evaluator(*flags).code == 0
    pupil.requests.clear()
    done = evaluator(*flags, "--as-published")
    assert done.code == 0 and done.json["a"]["pass_rate"] is not None
    assert {(body["temperature"], body["max_tokens"]) for body in pupil.requests} == {(0.8, 4096)}
    assert {"read", "grep"} < {tool["function"]["name"] for tool in pupil.requests[0]["tools"]}
    said = {
        "max_model_calls is 17 here and was 32 in training.",
        "context_length is 131072 here and was 8192 in training.",
    }
    assert said < set(done.json["notes"])
    assert done.json["folders"][0].endswith("eval/as-published/checkpoint-0.opencode")


def test_episodes_with_and_without_a_network_are_not_mixed(tmp_path, sets, pupil):
    run = write_run(tmp_path / "open", sets, sandbox_options={"network": "verifier"})
    flags = ["--run", run, "--server", pupil.url, "--checkpoint", "start", "--n", 1]
    assert "network is none here and was verifier in training" in evaluator(*flags, "--network", "none").out
    refused = evaluator(*flags)
    assert refused.code == 2 and "cannot be mixed" in refused.err and "network" in refused.err


def test_another_sandbox_leaves_the_runs_options_behind_and_is_noted(tmp_path, sets, pupil):
    run = write_run(tmp_path / "cloud", sets, sandbox="daytona", sandbox_options={"region": "eu"})
    done = evaluator("--run", run, "--server", pupil.url, "--n", 1, "--set", "sandbox=local", "--json")
    assert done.code == 0 and "sandbox is local here and was daytona in training." in done.json["notes"]


def test_best_is_the_step_that_validation_chose(run, pupil):
    flags = ["--server", pupil.url, "--n", 1, "--checkpoint", "best", "--json"]
    refused = evaluator(*flags)
    assert refused.code == 2 and "validate_steps" in refused.err
    record = RunRecord.read(run)
    record.validations = [Validation(step=step, outcomes=won) for step, won in ((0, "00"), (2, "11"), (6, "10"))]
    record.write(run)
    result = evaluator(*flags).json
    assert result["b"]["name"] == "checkpoint-2" and "best is checkpoint-2, of 3" in " ".join(result["notes"])
