"""The commands as a user types them, with nothing mocked: OpenCode, bubblewrap, Harbor, OpenEnv, our server and TRL."""

import os
import resource
import shutil
import signal
from collections import Counter
from unittest import mock

import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness_rl.rollout.records import read_episode
from harness_rl.rollout.run_record import RunRecord, TaskSetRecord, list_checkpoints
from harness_rl.rollout.serving import render_prompt, resolve_chat_template
from harness_rl.sandbox_prep import load_tasks
from harness_rl.trainer.checkpoints import damage
from harness_rl.trainer.metrics import read_metrics
from harness_rl.trainer.position import Position
from support.episodes import answer_task
from support.training import finish, json_of, start, wait_until, write_project

SECRET = "hf_made_up_for_this_test"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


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
    # A little noise keeps groups from being dropped, and so steps coming, once the policy is always right.
    (project / "noisy.py").write_text("import random\n\ndef reward(e):\n    return e.grade + random.random() / 1000\n")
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
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_trainer_takes_a_step_on_opencode_episodes(trained):
    run, output = trained
    (step,) = read_metrics(run)
    assert step["grad_norm"] > 0
    assert step["logprob_diff/mean"] < 1e-3
    assert step["logprob_diff/max"] < 0.05
    assert chance_of_the_better_answer(run, 0) != chance_of_the_better_answer(run, 1)
    episodes = [read_episode(path) for path in (run / "episodes").iterdir()]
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
def test_the_policy_learns_through_a_dead_server_a_stop_and_a_kill(project, warm):
    trainer = start(project, "trainer", "--out", warm, "--steps", 100, "--set", "save_steps=100")
    wait_until(lambda: len(read_metrics(warm)) >= 1, trainer)
    trainer.suspend()  # or it would train on while the second starts up
    assert "another trainer is running" in finish(start(project, "trainer", "--out", warm), code=2)
    trainer.resume()
    trainer.send_signal(signal.SIGTERM)
    assert "Continue with" in finish(trainer, code=128 + signal.SIGTERM)
    saved = max(list_checkpoints(warm))
    assert saved == len(read_metrics(warm)) > 0

    trainer = start(project, "trainer", "--resume", warm, "--steps", 100, "--set", "save_steps=1")
    wait_until(lambda: len(read_metrics(warm)) > saved, trainer)
    servers = [
        child for child in trainer.children(recursive=True) if "harness_rl.rollout.serving.cpu" in child.cmdline()
    ]
    servers[-1].kill()
    killed_at = len(read_metrics(warm))
    wait_until(lambda: len(read_metrics(warm)) >= killed_at + 10, trainer)
    children = trainer.children(recursive=True)
    trainer.kill()
    assert_all_ended(children)
    assert "restarting it" in finish(trainer, code=-signal.SIGKILL)

    # The newest checkpoint is damaged, so the run goes on from the one before it.
    *_, good, last = list_checkpoints(warm).values()
    (last / "optimizer.pt").write_bytes(b"cut off")
    position, before = Position.read(good), set((warm / "episodes").iterdir())
    steps = int(last.name.removeprefix("checkpoint-")) + 2
    assert "passing over" in finish(start(project, "trainer", "--out", warm, "--steps", steps))

    assert [row["step"] for row in read_metrics(warm)] == list(range(1, steps + 1))
    assert damage(list_checkpoints(warm)[steps]) is None
    played = Counter(read_episode(path).group for path in set((warm / "episodes").iterdir()) - before)
    reached = Position.read(list_checkpoints(warm)[steps]).next
    assert {group for group in played if group < reached} == set(range(position.next, reached)) - set(position.done)
    assert not any(row.get("failures/engine_count") for row in read_metrics(warm))
    assert chance_of_the_better_answer(warm, steps) > chance_of_the_better_answer(warm, 0) + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("fits", ["nothing large", "the adapter"])
def test_a_disk_that_refuses_a_write_loses_nothing_that_was_saved(project, warm, fits):
    trainer = start(project, "trainer", "--out", warm, "--steps", 100, "--set", "save_steps=1")
    wait_until(lambda: len(list_checkpoints(warm)) > 1, trainer)
    adapter = (warm / "checkpoints/checkpoint-0/adapter_model.safetensors").stat().st_size
    largest = int(adapter * (1.5 if fits == "the adapter" else 0.5))  # the optimizer's state is twice the adapter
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
    assert "groups_without_contrast" in report
    assert "policy server: answers" in report


@pytest.mark.slow
def test_two_processes_train_one_policy_and_a_dead_one_ends_the_run(project, warm):
    record = RunRecord.read(warm)
    record.recipe |= {"trainer_gpus": 2, "save_steps": 1}
    record.write(warm)
    trainer = start(project, "trainer", "--out", warm, "--steps", 100)
    wait_until(lambda: len(list_checkpoints(warm)) > 3, trainer)
    children = trainer.children(recursive=True)
    (follower,) = [child for child in children if "harness_rl.trainer.follower" in child.cmdline()]
    follower.kill()
    assert "a training process died" in finish(trainer, code=1)
    assert_all_ended(children)

    steps = max(list_checkpoints(warm)) + 6
    finish(start(project, "trainer", "--out", warm, "--steps", steps))
    assert [row["step"] for row in read_metrics(warm)] == list(range(1, steps + 1))
    # Each rank scores its own rows, so this holds only while both have the weights that the server was sent.
    assert max(row["logprob_diff/max"] for row in read_metrics(warm) if "logprob_diff/max" in row) < 0.05
    assert chance_of_the_better_answer(warm, steps) > chance_of_the_better_answer(warm, 0) + 0.05


@pytest.mark.slow
def test_a_run_starts_from_another_runs_adapter_and_follows_its_schedule(project, trained, tmp_path):
    adapter = list_checkpoints(trained[0])[1]
    changes = [f"start_from={adapter}", "warm_start.examples=0", "context_length=200", "schedule=linear"]
    options = ["--recipe", "tiny.toml", "--out", tmp_path / "run", *(f"--set={change}" for change in changes)]
    assert "has rank 16" in finish(start(project, "trainer", *options, "--set=lora.rank=8"), code=2)
    finish(start(project, "trainer", *options, "--steps", 3, "--set=warmup_steps=1"))
    assert chance_of_the_better_answer(tmp_path / "run", 0) == chance_of_the_better_answer(trained[0], 1)
    assert [row["learning_rate"] for row in read_metrics(tmp_path / "run")] == pytest.approx([0, 3e-4, 1.5e-4])
