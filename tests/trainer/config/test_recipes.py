"""Recipes, and what the command refuses before anything costly starts."""

import json
import socket
import subprocess
import sys

import pytest

from harness_rl.common.errors import InputError
from harness_rl.rollout.records.run import RunRecord
from harness_rl.trainer import cli
from harness_rl.trainer.config import plan
from harness_rl.trainer.config.loader import load_recipe, recipe_names
from support.sandbox import write_task
from support.training import write_project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def refused(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    monkeypatch.setattr("harness_rl.trainer.preflight.tune_libraries", lambda engine: None)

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
        ("temperature=0", "temperature: at 0 the episodes of a group are all alike"),
        ("learning_rate=nan", "learning_rate"),
        ("reward_options.judge.api_key=sk-0123456789abcdef", "reward_options.judge.api_key looks like a secret"),
        ("warm_start.examples=some", "warm_start.examples: it should be 'all'"),
        ("warm_start.source=missing", "warm_start"),
        ("group_size=1", "group_size"),
        ("harness=vim", "one of opencode, shell"),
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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("tool_parser=xlm", "tool_parser"),
        ("tool_parser=xlm server.url=http://127.0.0.1:1", "tool_parser"),
        ("chat_template=startr", "chat_template"),
        ("sandbox=daytna", 'did you mean "daytona"'),
        ("sandbox_options.network=on", "choose from none, verifier, all"),
        ("sandbox_options.network=all sandbox=docker", "from each task.toml"),
        ("loss=clippd", "loss"),
        ("sync=merged", "engine=vllm"),
        ("engine=vllm", "dtype=bfloat16"),
        ("model=./missing", "config.json"),
        ("start_from=missing", "no folder"),
        ("tasks.test=smoldata:tset", "tasks.test: "),
        ("tasks.train=startr:train", 'did you mean "starter"'),
        ("tasks.test=tasks", "not be held out"),
        ("tasks.validation=./held-out/../tasks/task-2", "tasks/task-2, so"),
        ("tasks.train=smoldata:validation tasks.test=smoldata-cloud:eval", "both have smoldata:validation"),
    ],
)
def test_a_dry_run_refuses_what_a_run_would(refused, settings, message):
    assert message in refused("--dry-run", *(f"--set={each}" for each in settings.split()))


def test_a_run_keeps_its_network_but_may_list_more_hosts():
    before, listed, closed = (
        load_recipe("starter", ["sandbox_options.network=verifier", *more])
        for more in ([], ["sandbox_options.network_allow=mirror,10.0.0.0/8"], ["sandbox_options.network=none"])
    )
    assert listed.network.allow == ("mirror", "10.0.0.0/8")
    assert plan.same_experiment(before, [listed]) is listed
    with pytest.raises(InputError, match="network was 'verifier', now 'none'"):
        plan.same_experiment(before, [closed])


def test_tasks_that_cannot_run_are_refused(refused, tmp_path):
    write_task(tmp_path / "built/task", "separate", toml="[environment]\ngpus = 1")
    assert "gpus" in refused("--set", f"tasks.train={tmp_path / 'built'}")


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
    ("gpus", "name", "sync", "server_gpus"),
    [
        ([], "starter-short", "adapter", None),
        ([4], "starter-short", "adapter", None),
        ([12], "starter-gpu", "adapter", None),
        ([24], "lfm-small", "adapter", None),
        ([80], "lfm", "adapter", None),
        ([80, 80], "lfm", "merged", [1]),
        ([39.5] * 8, "lfm", "merged", [1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_the_machine_decides_the_default_recipe_and_the_sync(monkeypatch, capsys, gpus, name, sync, server_gpus):
    monkeypatch.setattr(plan, "gpu_memory", lambda: gpus)
    monkeypatch.setattr("harness_rl.rollout.serving.engines.gpu_memory", lambda: gpus)
    made = plan.make_plan(None, [], None)
    assert (made.recipe.name, made.sync, made.server_gpus) == (name, sync, server_gpus)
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


@pytest.mark.parametrize("gpus", [[80], [80, 80]])
def test_the_servers_share_of_a_gpu_can_be_set_and_merged_sync_needs_only_one(gpus):
    assert plan.divide_machine(load_recipe("lfm", ["server.memory_share=0.5", "sync=merged"]), gpus)[0] == "merged"
    with pytest.raises(InputError, match="memory_share is for a vLLM server that we start"):
        plan.divide_machine(load_recipe("starter", ["server.memory_share=0.5"]), gpus)


@pytest.mark.parametrize(
    ("recipe", "changes", "rounding"),
    [
        ("lfm", [], "stochastic"),
        ("lfm", ["lora=none"], "nearest"),
        ("starter", ["lora=none"], "nearest"),
        ("lfm-full", [], "nearest"),
        ("lfm-full", ["rounding=stochastic"], "stochastic"),
    ],
)
def test_full_fine_tuning_rounds_to_nearest_unless_told_otherwise(recipe, changes, rounding):
    assert load_recipe(recipe, changes).rounding == rounding


def test_a_mix_names_its_sets_by_the_ends_of_their_paths_and_a_weight_of_0_takes_one_out(tmp_path):
    for folder in ("sql/train", "shell/train"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "mix.toml").write_text('extends = "starter"\ntasks.train = {"sql/train" = 3, "shell/train" = 1, x = 1}')
    recipe = load_recipe(str(tmp_path / "mix.toml"), ["tasks.train.x=0", "tasks.validation=none"])
    assert load_recipe(recipe.model_dump(mode="json")) == recipe
    assert recipe.tasks.mix["sql/train"] == (str(tmp_path / "sql/train"), 3)
    assert list(recipe.tasks.sources) == ["train/shell/train", "train/sql/train", "test"]
    for bad in ("{}", "{a = 0}", "{a = 2, b = -1}", "{a = true}", '{a = "much"}', "{a = inf}"):
        with pytest.raises(InputError, match=r"tasks\.train"):
            load_recipe("starter", [f"tasks.train={bad}"])


@pytest.mark.parametrize(
    ("text", "overrides", "options"),
    [
        ('extends = "lfm-small"', [], {"weight": 1.0}),
        (
            'extends = "lfm"\nreward = "correctness_plus_efficiency"',
            ["reward_options.budget=9"],
            {"weight": 1, "budget": 9},
        ),
        ('extends = "lfm-small"\nreward = "mine:score"', [], {}),
        ('extends = "analyst"', ["reward=fineenvs", "reward_options.scale=4"], {"scale": 4}),
        ('extends = "lfm"\nreward_options = {times = 2}', ["reward=mine:score"], {"times": 2}),
    ],
)
def test_a_bundled_recipes_reward_options_stay_with_its_reward(tmp_path, text, overrides, options):
    (tmp_path / "mine.toml").write_text(text)
    assert load_recipe(str(tmp_path / "mine.toml"), overrides).reward_options == options
