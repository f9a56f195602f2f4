import json
import tempfile
from pathlib import Path

import pytest

from harness_rl.rollout import Failure
from harness_rl.trainer.config.loader import load_recipe
from harness_rl.trainer.doctor import before_run
from support.doctor import report
from support.evaluations import episode, write_tasks
from support.models import tiny_llama


@pytest.fixture(autouse=True)
def temporary_folders(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("t")))


def judged(episodes, *settings):
    return {finding.id: finding for finding in before_run.judge_episodes(load_recipe("lfm", settings), episodes)}


@pytest.mark.slow
def test_a_real_trial_finds_that_a_babbling_model_is_cut_off(capsys, tmp_path):
    """Through the CPU server, the proxy and real sandboxes."""
    tasks, test = (write_tasks(tmp_path / name, 4) for name in ("tasks", "test"))
    settings = {"model": str(tiny_llama(tmp_path / "model")), "engine": "cpu", "tool_parser": "lfm2"}
    settings |= {"harness": "shell", "max_output_tokens": 8, "tasks.train": str(tasks), "tasks.test": str(test)}
    (tmp_path / "mine.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    answer = report(capsys, "--recipe", tmp_path / "mine.toml", "--episodes", 6)
    findings = {finding["id"]: finding for finding in answer["findings"] if finding["id"] != "disk"}
    assert list(findings) == ["cut_off_replies", "exposed_grader", "evaluation_too_small"]
    assert "of 6" in findings["cut_off_replies"]["evidence"]
    assert len(list(Path(tempfile.tempdir).glob("harness-rl-doctor-*/episodes/*.json"))) == 6


def test_the_machine_is_held_against_the_recipe():
    def ids(*settings):
        return [finding.id for finding in before_run.check_machine(load_recipe("starter", settings))]

    assert ids("keep_episodes_gb=1e9", "in_flight=10000") == ["disk", "overloaded"]
    assert ids("keep_episodes_gb=0") == []


def test_a_trial_tells_the_reference_baseline_from_the_published_one():
    def trial(passes):
        return [episode(f"task-{number}", float(number < passes)) for number in range(64)]

    assert list(judged(trial(8))) == ["low_baseline"]
    assert judged(trial(21)) == {}
    assert list(judged(trial(0))) == ["low_baseline", "no_contrast"]
    assert judged(trial(0), "warm_start.examples=100") == {}


def test_one_failure_of_ours_in_a_trial_is_reported():
    episodes = [episode(f"task-{number}", float(number % 2)) for number in range(8)]
    episodes[0].grade, episodes[0].failure = None, Failure(cause="grade", detail="reward.txt is empty")
    assert "reward.txt is empty" in judged(episodes)["failures"].evidence


@pytest.mark.parametrize("body", ["1 / 0", "float('nan')", "'1.0'"])
def test_a_reward_that_would_stop_training_is_found(monkeypatch, tmp_path, body):
    name = f"doctor_reward_{len(body)}_{ord(body[0])}"
    (tmp_path / f"{name}.py").write_text(f"def score(episode):\n    return {body}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert list(judged([episode("a", 1.0)], f"reward={name}:score")) == ["cannot_start"]
