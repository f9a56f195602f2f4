"""Recipes, and what the command refuses before anything costly starts."""

import json
import socket
import subprocess
import sys

import pytest

from harness_rl.rollout.run_record import RunRecord
from harness_rl.sandbox_prep import load_tasks
from harness_rl.sandbox_prep.errors import InputError
from harness_rl.trainer import cli, plan
from harness_rl.trainer.recipe_loader import load_recipe, recipe_names
from harness_rl.trainer.task_sets import check_playable
from support.sandbox import write_task
from support.training import write_project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def refused(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    monkeypatch.setattr("harness_rl.trainer.job.tune_libraries", lambda engine: None)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main(["--recipe", "tiny.toml", *arguments])
        assert stop.value.code == 2
        assert not (project / "runs").exists()
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("name", recipe_names())
def test_a_dry_run_prints_a_file_that_gives_the_same_recipe(name, tmp_path, capsys):
    cli.main(["--recipe", name, "--dry-run"])
    (tmp_path / "copy.toml").write_text(capsys.readouterr().out)
    assert load_recipe(str(tmp_path / "copy.toml")) == load_recipe(name)


def test_a_dry_run_imports_no_torch_and_writes_nothing(tmp_path):
    code = "import sys; from harness_rl.trainer.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    arguments = ["--dry-run", "--json", "--steps", "7", "--set", "lora.rank=8", "--set", "lora.targets=q_proj,v_proj"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, capture_output=True, check=True)
    recipe = json.loads(done.stdout)
    assert (recipe["steps"], recipe["lora"]) == (7, {"rank": 8, "alpha": 64, "targets": ["q_proj", "v_proj"]})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_extends_a_recipe_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "my tasks").mkdir()
    text = '# café\r\nextends = "lfm"\r\n[lora]\r\nrank = 4\r\n[tasks]\r\ntrain = "my tasks"\r\n'
    (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
    recipe = load_recipe(str(tmp_path / "mine.toml"), ["seed=1"])
    assert (recipe.name, recipe.seed, recipe.lora.rank, recipe.learning_rate) == ("mine", 1, 4, 2e-5)
    assert (recipe.tasks.train, recipe.tasks.test) == (str(tmp_path / "my tasks"), "smoldata:test")


def test_a_file_that_extends_itself_is_refused(tmp_path):
    (tmp_path / "loop.toml").write_text('extends = "loop.toml"')
    with pytest.raises(InputError, match="extends itself"):
        load_recipe(str(tmp_path / "loop.toml"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("learning_rat=1", 'learning_rat is not a recipe key; did you mean "learning_rate"?'),
        ("lora.rnk=1", 'did you mean "lora.rank"?'),
        ("learning_rate=-1", "learning_rate: it should be greater than 0, not -1"),
        ("learning_rate=nan", "learning_rate"),
        ("reward_options.judge.api_key=sk-0123456789abcdef", "reward_options.judge.api_key looks like a secret"),
        ("warm_start.examples=some", "warm_start.examples: it should be 'all'"),
        ("warm_start.source=missing", "warm_start"),
        ("group_size=1", "group_size"),
        ("harness=vim", "'opencode', 'shell'"),
        ("steps", "key=value"),
        ("row_tokens=100", "raise row_tokens"),
        ("context_length=100000", "more than this model's 32768"),
        ("reward=corectness", 'did you mean "correctness"?'),
        ("tool_parser=xml", "tool_parser"),
        ("sync=merged", "engine=vllm"),
        ("tasks.train=./missing", "tasks.train"),
        ("lora.targets=qproj,v_proj", '"qproj" matches no module of this model; did you mean "q_proj"?'),
        ("lora.targets=embed_tokens", "only the linear layers"),
        ("lora.targets=lm_head", "only the linear layers"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(refused, setting, message):
    assert message in refused("--set", setting)


def test_tasks_that_cannot_run_are_refused_and_those_open_to_tampering_are_warned_of(refused, tmp_path, capsys):
    write_task(tmp_path / "open/task", "shared")
    check_playable(load_tasks(str(tmp_path / "open")), "local")
    assert "tamper with the grader" in capsys.readouterr().out
    check_playable(load_tasks("tasks"), "local")
    assert capsys.readouterr().out == ""
    write_task(tmp_path / "built/task", "separate", dockerfile="RUN make\n")
    assert "RUN" in refused("--set", f"tasks.train={tmp_path / 'built'}")


def test_a_taken_port_is_refused_naming_its_holder(refused):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        message = refused("--set", f"server.port={port}")
    assert str(port) in message
    assert "pytest" in message or "python" in message


def test_a_folder_that_is_not_a_run_is_left_alone(refused):
    assert "is not a run" in refused("--out", "tasks")
    assert "trainer --help" in refused("--stepz", "3")


def test_a_run_goes_on_with_more_steps_but_not_with_another_model_or_changed_tasks(refused, tmp_path):
    recipe = load_recipe("tiny.toml")
    tasks = {"train": {"source": recipe.tasks.train, "digest": "older", "count": 4}}
    RunRecord(recipe=recipe.model_dump(), policy=recipe.policy, episode=recipe.episode, tasks=tasks).write(tmp_path)
    assert plan.make_plan(None, ["steps=9"], tmp_path).recipe == recipe.model_copy(update={"steps": 9})
    assert "now 'other/model'" in refused("--out", str(tmp_path), "--set", "model=other/model")
    assert "has changed since this run began" in refused("--out", str(tmp_path))


@pytest.mark.parametrize(
    ("gpus", "name", "sync", "server_gpus", "shared"),
    [
        ([], "starter", "adapter", None, False),
        ([24], "starter", "adapter", None, False),
        ([80], "lfm", "adapter", None, True),
        ([80, 80], "lfm", "merged", [1], False),
    ],
)
def test_the_machine_decides_the_default_recipe_and_the_sync(
    monkeypatch, capsys, gpus, name, sync, server_gpus, shared
):
    monkeypatch.setattr(plan, "gpu_memory", lambda: gpus)
    monkeypatch.setattr("harness_rl.rollout.serving.engines.gpu_memory", lambda: gpus)
    made = plan.make_plan(None, [], None)
    assert (made.recipe.name, made.sync, made.server_gpus) == (name, sync, server_gpus)
    assert (made.server_memory_share is not None) == shared
    assert f"Recipe {name}" in capsys.readouterr().err


def test_gpus_are_divided_between_ranks_and_copies_of_the_server(monkeypatch):
    def servers(*settings):
        return plan.make_plan("lfm", settings, None).server_gpus

    monkeypatch.setattr(plan, "gpu_memory", lambda: [80] * 8)
    monkeypatch.setattr("harness_rl.rollout.serving.engines.gpu_memory", lambda: [80] * 8)
    assert servers("trainer_gpus=2", "server.tensor_parallel=2") == [2, 3, 4, 5, 6, 7]
    assert servers("server.tensor_parallel=4") == [1, 2, 3, 4]
    assert servers("sync=adapter", "server.tensor_parallel=2") == [1, 2]
    with pytest.raises(InputError, match="need 9 GPUs, and 8 are visible"):
        servers("trainer_gpus=8")
