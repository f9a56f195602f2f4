"""The commands as a user types them, with nothing mocked: OpenCode, bubblewrap, Harbor, OpenEnv, our server and TRL."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from fastapi.testclient import TestClient
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness_rl.evaluator.pages.viewer import make_app
from harness_rl.rollout.records import RunRecord, TaskSetRecord, list_checkpoints
from harness_rl.rollout.records.episodes import read_episode
from harness_rl.rollout.records.metrics import read_metrics
from harness_rl.rollout.serving import render_prompt, resolve_chat_template
from harness_rl.sandbox_prep import load_tasks
from harness_rl.trainer.run.checkpoints import damage
from harness_rl.trainer.run.position import Position
from support.episodes import answer_task
from support.processes import children, living
from support.training import finish, json_of, start, wait_until, write_project

SECRET = "hf_made_up_for_this_test"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = write_project(tmp_path_factory.mktemp("project"))
    # A little noise keeps groups from being dropped, and so steps coming, once the policy is always right.
    (project / "noisy.py").write_text("import random\n\ndef reward(e):\n    return e.grade + random.random() / 1000\n")
    return project


@pytest.fixture(scope="module")
def trained(project):
    """One step through the real OpenCode."""
    options = ["--set", "harness=opencode", "--set", "max_staleness=1", "--set", "context_length=200"]
    with mock.patch.dict(os.environ, dict.fromkeys(("HF_TOKEN", "OPENAI_API_KEY"), SECRET)):
        output = finish(start(project, "trainer", "--recipe", "tiny.toml", "--steps", 1, *options))
    (run,) = (project / "runs").iterdir()
    return run, output


@pytest.fixture
def warm(project, trained, tmp_path):
    """A run with the quick harness that has got as far as its warm start."""
    record = RunRecord.read(trained[0])
    record.recipe |= {"harness": "shell", "context_length": 200, "max_staleness": 2, "reward": "noisy:reward"}
    # Adam takes as long a step on that noise as on a grade, so no task may accept both answers: it would teach either.
    for number in range(4):
        answer_task(tmp_path / "strict" / f"task-{number}", "Go.", {"tests/expected.txt": "1"})
    record.recipe["tasks"]["train"] = source = str(tmp_path / "strict")
    record.tasks["train"] = TaskSetRecord(source=source, digest=load_tasks(source).digest, count=4)
    record.write(tmp_path / "run")
    shutil.copytree(trained[0] / "checkpoints/checkpoint-0", tmp_path / "run/checkpoints/checkpoint-0")
    return tmp_path / "run"


def chance_of_the_better_answer(run, step):
    policy = RunRecord.read(run).policy
    tokenizer = AutoTokenizer.from_pretrained(policy.model)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(policy.model), list_checkpoints(run)[step])
    messages, tools = [{"role": "user", "content": "Go."}], [{"function": {"name": "bash"}}]
    ids = render_prompt(tokenizer, resolve_chat_template(policy), messages, tools)
    ids += tokenizer.encode('<|tool_call_start|>[bash(command="echo ', add_special_tokens=False)
    return model(torch.tensor([ids])).logits[0, -1].softmax(-1)[tokenizer.convert_tokens_to_ids("1")].item()


def assert_all_ended(processes):
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert living(alive) == []


def assert_the_episodes_add_up_to_the_steps(run):
    recipe, groups = RunRecord.read(run).recipe, defaultdict(list)
    for episode in map(read_episode, (run / "episodes").glob("*.json")):
        assert (episode.step is None) != (episode.dropped is None)
        groups[episode.group].append(episode)
    assert max(map(len, groups.values())) == recipe["group_size"]
    for row in read_metrics(run):
        fed = [group for group in groups.values() if any(episode.step == row["step"] for episode in group)]
        episodes = [episode for group in fed for episode in group]
        assert len(episodes) == row["batch/groups_per_step"] * recipe["group_size"]
        assert sum(episode.trained_tokens for episode in episodes) == row["batch/trained_tokens_per_step"]
        lag = row["step"] - min(turn.policy_version for episode in episodes if episode.step for turn in episode.turns)
        assert row["sample/staleness_max"] == lag <= recipe["max_staleness"]
    assert_the_viewer_counts_as_the_trainer_did(run)


def assert_the_viewer_counts_as_the_trainer_did(run):
    viewer = TestClient(make_app(run), base_url="http://127.0.0.1")
    counts = {row["step"]: int(row["batch/trained_tokens_per_step"]) for row in read_metrics(run)}
    for step, tokens in [*counts.items(), ("", sum(counts.values()))]:
        assert f"; {tokens:,} tokens of these went" in viewer.get(f"/episodes?shelf=training&step={step}").text
    marked = 0
    for path in (run / "episodes").glob("*.json"):
        page = viewer.get(f"/episode?shelf=training&file={path.name}").text
        marked += page.count('class="token in-loss" data-logprob')
        if advantage := read_episode(path).advantage:
            assert f"<dt>advantage</dt><dd>{round(advantage, 9):+.4g}<" in page
    assert marked == sum(counts.values()) and f"<dd>{marked:,}</dd>" in viewer.get("/").text
    assert "This run has stored none" not in viewer.get("/").text


def test_trainer_takes_a_step_on_opencode_episodes(trained):
    run, output = trained
    (step,) = read_metrics(run)
    assert 0 < step["rollout/model_share"] <= 1 and 0 < step["perf/cores_busy"] <= 1
    assert step["grad_norm"] > 0
    assert step["logprob_diff/mean"] < 1e-3
    assert step["logprob_diff/max"] < 0.05
    assert chance_of_the_better_answer(run, 0) != chance_of_the_better_answer(run, 1)
    episodes = [read_episode(path) for path in (run / "episodes").iterdir()]
    assert_the_episodes_add_up_to_the_steps(run)
    assert {episode.grade for episode in episodes} == {0, 1}
    assert all("You are powered by the model named" in episode.transcript[0]["content"] for episode in episodes)
    assert RunRecord.read(run).finished
    assert [path for path in run.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
    assert all(
        word in output for word in ("Step 1/1", "reward", "pass rate", "tool calls", "in flight", "uv run evaluator")
    )


def test_evaluator_finds_the_run_and_plays_the_prompts_of_training(project, trained):
    run, _ = trained
    result = json_of(project, "evaluator", "--n", 1)
    assert (result["a"]["graded"], result["b"]["graded"], result["verdict"]) == (1, 1, "inconclusive")
    held_out = [read_episode(path) for path in (run / "eval").glob("*/episodes/*.json")]
    training = read_episode(next((run / "episodes").iterdir()))
    assert [episode.turns[0].prompt_ids for episode in held_out] == [training.turns[0].prompt_ids] * 2


@pytest.mark.slow
def test_the_policy_learns_through_a_dead_server_a_closed_terminal_and_a_kill(project, warm):
    window, terminal = os.openpty()
    command = ["setsid", "--ctty", Path(sys.executable).with_name("trainer"), "--out", warm, "--steps", "100"]
    trainer = psutil.Popen(
        [*command, "--set=save_steps=100"], cwd=project, stdin=terminal, stdout=terminal, stderr=terminal
    )
    os.close(terminal)
    trainer.stdout = os.fdopen(window, "rb", buffering=0)
    os.set_blocking(window, False)
    wait_until(lambda: not trainer.stdout.read(2**16) and read_metrics(warm), trainer)
    trainer.suspend()  # or it would train on while the second starts up
    assert "another trainer is running" in finish(start(project, "trainer", "--out", warm), code=2)
    trainer.resume()
    trainer.stdout.close()
    assert trainer.wait(120) == 128 + signal.SIGHUP
    assert "Continue with" in (warm / "logs/trainer.log").read_text()
    saved = max(list_checkpoints(warm))
    assert saved == len(read_metrics(warm)) > 0

    trainer = start(project, "trainer", "--resume", warm, "--steps", 100, "--set", "save_steps=1")
    wait_until(lambda: len(read_metrics(warm)) > saved, trainer)
    children(trainer, given="harness_rl.rollout.serving.cpu")[-1].kill()
    children(trainer, given="harness_rl.rollout.cluster.process")[0].kill()
    killed_at = len(read_metrics(warm))
    wait_until(lambda: len(read_metrics(warm)) >= killed_at + 10, trainer)
    started = children(trainer)
    trainer.kill()
    assert_all_ended(started)
    assert "restarting it" in finish(trainer, code=-signal.SIGKILL)

    # The newest checkpoint is damaged, so the run goes on from the one before it.
    *_, good, last = list_checkpoints(warm).values()
    (last / "optimizer.pt").write_bytes(b"cut off")
    position, before = Position.read(good), set((warm / "episodes").glob("*.json"))
    steps = int(last.name.removeprefix("checkpoint-")) + 2
    assert "passing over" in finish(start(project, "trainer", "--out", warm, "--steps", steps))

    assert [row["step"] for row in read_metrics(warm)] == list(range(1, steps + 1))
    assert damage(list_checkpoints(warm)[steps]) is None
    played = Counter(read_episode(path).group for path in set((warm / "episodes").glob("*.json")) - before)
    reached = Position.read(list_checkpoints(warm)[steps]).next
    assert {group for group in played if group < reached} == set(range(position.next, reached)) - set(position.done)
    assert_the_episodes_add_up_to_the_steps(warm)
    assert not any(row.get("failures/engine_count") for row in read_metrics(warm))
    assert chance_of_the_better_answer(warm, steps) > chance_of_the_better_answer(warm, 0) + 0.1


@pytest.mark.slow
def test_a_run_whose_disk_fills_saves_its_last_step(project, warm, tmp_path):
    script = """
        mkdir "$2" && mount -t tmpfs -o size=96m none "$2" && cp -a "$1/." "$2" || exit 99
        "$0" --out "$2" --steps 100 --set save_steps=100 &
        until grep -qs '"step": 2,' "$2/metrics.jsonl"; do kill -0 $! || exit 98; sleep 0.1; done
        cat /dev/zero > "$2/filler" 2>/dev/null
        wait $!; code=$?
        rm "$2/filler"; cp -a "$2/." "$1"; exit $code
    """
    command = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        script,
        Path(sys.executable).with_name("trainer"),
        warm,
        tmp_path / "disk",
    ]
    output = finish(psutil.Popen(command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True), 1)
    saved = max(list_checkpoints(warm))
    assert saved == len(read_metrics(warm)) >= 2 and damage(list_checkpoints(warm)[saved]) is None
    assert "No space left on device" in output and f"Step {saved} is saved" in output


@pytest.mark.slow
def test_a_disk_that_refuses_a_write_loses_nothing_that_was_saved(project, warm):
    trainer = start(project, "trainer", "--out", warm, "--steps", 100, "--set", "save_steps=1")
    wait_until(lambda: len(list_checkpoints(warm)) > 1, trainer)
    adapter = (warm / "checkpoints/checkpoint-0/adapter_model.safetensors").stat().st_size
    largest = int(adapter * 1.5)  # the optimizer's state is twice the adapter
    trainer.rlimit(resource.RLIMIT_FSIZE, (largest, largest))
    output = finish(trainer, code=1)
    assert f"Step {max(list_checkpoints(warm))} is saved" in output
    assert "is its disk full?" in output
    assert not any(map(damage, list_checkpoints(warm).values()))


@pytest.mark.slow
def test_a_stall_is_explained_and_ends_the_run(project, warm):
    (project / "flat.py").write_text("def reward(episode):\n    return 0.0\n")
    record = RunRecord.read(warm)
    record.recipe |= {"reward": "flat:reward", "stall_minutes": 0.3}
    record.write(warm)
    assert "no step for 0.3 minutes" in finish(start(project, "trainer", "--out", warm), code=1)
    report = (warm / "logs/stall.txt").read_text()
    assert "groups_with_equal_rewards" in report
    assert "policy server: answers" in report


def with_validation_tasks(run, folder, count):
    for number in range(count):
        answer_task(folder / f"held-{number}", "Go.", {"tests/expected.txt": "1"})
    record, source = RunRecord.read(run), str(folder)
    record.recipe["tasks"]["validation"] = source
    record.tasks["validation"] = TaskSetRecord(source=source, digest=load_tasks(source).digest, count=count)
    return record


@pytest.mark.slow
def test_two_processes_train_one_policy_and_a_dead_one_ends_the_run(project, warm, tmp_path):
    record = with_validation_tasks(warm, tmp_path / "validation", 2)
    record.recipe |= {"trainer_gpus": 2, "save_steps": 1, "validate_steps": 4}
    record.write(warm)
    trainer = start(project, "trainer", "--out", warm, "--steps", 100)
    wait_until(lambda: len(list_checkpoints(warm)) > 3, trainer)
    started = children(trainer)
    (follower,) = children(trainer, given="harness_rl.trainer.rl.follower")
    follower.kill()
    assert "a training process died" in finish(trainer, code=1)
    assert_all_ended(started)

    steps = max(list_checkpoints(warm)) + 6
    finish(start(project, "trainer", "--out", warm, "--steps", steps))
    assert [row["step"] for row in read_metrics(warm)] == list(range(1, steps + 1))
    assert [each.step for each in RunRecord.read(warm).validations] == [*range(0, steps, 4), steps]
    # Each rank scores its own rows, so this holds only while both have the weights that the server was sent.
    gaps = {row["step"]: row["logprob_diff/max"] for row in read_metrics(warm) if "logprob_diff/max" in row}
    assert {2, steps - 4, steps} <= gaps.keys() and max(gaps.values()) < 0.05
    assert_the_episodes_add_up_to_the_steps(warm)
    assert chance_of_the_better_answer(warm, steps) > chance_of_the_better_answer(warm, 0) + 0.05


@pytest.mark.slow
def test_a_run_starts_from_another_runs_adapter_and_follows_its_schedule(project, trained, tmp_path):
    adapter = list_checkpoints(trained[0])[1]
    changes = [f"start_from={adapter}", "warm_start.examples=0", "schedule=linear"]
    changes += ["reward=correctness", "scale_advantages=true", "groups_per_step=1", "teacher=start"]
    options = ["--recipe", "tiny.toml", "--out", tmp_path / "run", *(f"--set={change}" for change in changes)]
    assert "has rank 16" in finish(start(project, "trainer", *options, "--set=lora.rank=8"), code=2)
    finish(start(project, "trainer", *options, "--steps", 3, "--set=warmup_steps=1"))
    assert chance_of_the_better_answer(tmp_path / "run", 0) == chance_of_the_better_answer(trained[0], 1)
    assert [row["learning_rate"] for row in read_metrics(tmp_path / "run")] == pytest.approx([0, 3e-4, 1.5e-4])

    finish(start(project, "trainer", "--resume", tmp_path / "run", "--steps", 5))
    distances = [abs(row["teacher/kl"]) for row in read_metrics(tmp_path / "run")]
    assert distances[0] < 1e-4 < max(distances[3:])  # the resumed run is still held against its start
    episodes = [*map(read_episode, (tmp_path / "run/episodes").glob("*.json"))]
    assert any(episode.dropped == "equal_rewards" for episode in episodes)
    assert max(abs(episode.advantage) for episode in episodes if episode.step) > 0.8  # unscaled, 0.75 is the most
    assert_the_episodes_add_up_to_the_steps(tmp_path / "run")


@pytest.mark.slow
def test_the_doctor_names_a_refused_step_until_the_run_goes_on(project, warm):
    def diverged():
        findings = json_of(project, "trainer", "doctor", warm)["findings"]
        return [each["evidence"] for each in findings if each["id"] == "diverged"]

    (project / "mendable.py").write_text("def loss(batch):\n    return batch.logprobs * float('nan')\n")
    record = RunRecord.read(warm)
    record.recipe |= {"loss": "mendable:loss", "loss_options": {}}
    record.write(warm)
    assert "is not finite" in finish(start(project, "trainer", "--out", warm), 1)
    (evidence,) = diverged()
    assert evidence.startswith("The run stopped because the gradient of step 1 is not finite")

    (project / "mendable.py").write_text("def loss(batch):\n    return -batch.ratio * batch.advantages\n")
    finish(start(project, "trainer", "--resume", warm))
    assert diverged() == []


_HARMFUL_AT_FIRST = """\
import os

HARMFUL = not os.path.exists("harm-done")


def loss(batch):
    open("harm-done", "w").close()
    return batch.logprobs if HARMFUL else -batch.ratio * batch.advantages
"""


@pytest.mark.slow
def test_validation_names_a_collapse_and_the_run_goes_back_to_its_best(project, warm, tmp_path):
    (project / "harmful.py").write_text(_HARMFUL_AT_FIRST)
    record = with_validation_tasks(warm, tmp_path / "validation", 48)
    record.recipe |= {"loss": "harmful:loss", "loss_options": {}, "learning_rate": 1e-3, "groups_per_step": 2}
    record.recipe |= {"steps": 9, "validate_steps": 8, "on_collapse": "best", "keep_checkpoints": 1}
    record.write(warm)
    output = finish(start(project, "trainer", "--out", warm))
    assert "The policy collapsed" in output and "Going back to step 0, at a learning rate of 0.0005" in output

    record = RunRecord.read(warm)
    assert (record.collapses[0].step, record.collapses[0].went_back, record.finished) == (8, True, True)
    assert [each.step for each in record.validations] == [0, 8, 9]
    assert {row["learning_rate"] for row in read_metrics(warm)} == {1e-3 / 2 ** len(record.collapses)}
    assert set(list_checkpoints(warm)) == {0, record.best([0, 8]), 9}  # Step 9 is saved before it has a score.
    assert_the_episodes_add_up_to_the_steps(warm)
    assert not any(read_episode(path).task.startswith("held") for path in (warm / "episodes").rglob("*.json"))
    for each in record.validations:
        played = [*map(read_episode, warm.glob(f"eval/validation-in-training/checkpoint-{each.step}/episodes/*"))]
        assert len(played) == 48 and sum(episode.grade for episode in played) == each.outcomes.count("1")
        assert {turn.policy_version for episode in played for turn in episode.turns} == {each.step + 1}
    finish(start(project, "evaluator", "report", warm))
    assert "These are validation tasks" in (warm / "report.html").read_text()
