import importlib.util
import os
import subprocess
import sys

import pytest

from harness_rl.common.errors import InputError
from harness_rl.sandbox_prep import load_tasks
from harness_rl.trainer.cli import main
from harness_rl.trainer.config.loader import load_recipe, recipe_names
from harness_rl.trainer.config.plan import make_plan
from harness_rl.trainer.doctor.examination import BUILT_IN_TEST_TASKS
from harness_rl.trainer.run.trackers import point_trackers_at, require_trackers
from support.doctor import FakeRun, found, report
from support.evaluations import write_tasks


def test_the_reference_recipe_is_flagged_worst_first(capsys):
    findings = report(capsys, "--recipe", "lfm-reference", "--static")["findings"]
    assert [(finding["id"], finding["severity"]) for finding in findings] == [
        ("learning_rate", "critical"),
        ("update_lost", "critical"),
        ("context_overflow", "warning"),
        ("bonus_outweighs_correctness", "warning"),
        ("trainer_waiting", "warning"),
        ("no_contrast", "note"),
        ("lora_targets", "note"),
    ]
    assert all(list(finding) == ["id", "severity", "evidence", "fix"] for finding in findings)


@pytest.mark.parametrize("name", sorted(set(recipe_names()) - {"lfm-reference"}))
def test_every_other_recipe_is_quiet(capsys, name):
    assert found(capsys, "--recipe", name, "--static") == {}


@pytest.mark.parametrize(
    ("recipe", "setting", "expected"),
    [
        ("lfm", "learning_rate=1e-6", "learning_rate"),
        ("lfm", "learning_rate=3e-3", "learning_rate"),
        ("lfm-full", "learning_rate=2e-5", "learning_rate"),
        ("lfm", "rounding=nearest", "update_lost"),
        ("lfm-full", "rounding=stochastic", "sampler_mismatch"),
        ("lfm", "scale_advantages=true", "bonus_outweighs_correctness"),
        ("lfm", "reward_options.weight=3", "bonus_outweighs_correctness"),
        ("analyst", "reward_options.weight=0.4", "no_contrast"),
        ("analyst", "scale_advantages=true", "bonus_outweighs_correctness"),
        ("lfm", "max_tool_output_bytes=none", "context_overflow"),
        ("starter", "max_tool_output_bytes=40000", "context_overflow"),
        ("starter", "max_output_tokens=8", "cut_off_replies"),
        ("starter", "temperature=0.1", "no_contrast"),
        ("starter", "group_size=2", "no_contrast"),
        ("lfm", "in_flight=8", "trainer_waiting"),
        ("lfm", "max_staleness=64", "staleness"),
        ("lfm", "tasks.test=none", "evaluation_too_small"),
    ],
)
def test_one_bad_setting_is_one_finding_whose_fix_cures_it(capsys, recipe, setting, expected):
    arguments = ["--recipe", recipe, "--static", "--set", setting]
    findings = found(capsys, *arguments)
    assert list(findings) == [expected]
    verb, change, *_ = findings[expected]["fix"].split()
    if verb == "Set" and "=" in change:
        assert found(capsys, *arguments, "--set", change.rstrip(".,")) == {}


@pytest.mark.parametrize(
    "settings",
    [("rounding=nearest", "sync=adapter"), ("scale_advantages=true", "reward=correctness"), ("reward=fineenvs",)],
)
def test_a_setting_that_is_harmless_in_its_company_is_let_be(capsys, settings):
    assert found(capsys, "--recipe", "lfm", "--static", *(f"--set={setting}" for setting in settings)) == {}


def test_the_test_set_is_held_against_the_gain_sought(capsys, tmp_path):
    small = ["--recipe", "lfm", "--static", "--set", f"tasks.test={write_tasks(tmp_path, 40)}"]
    assert "40 test tasks" in found(capsys, *small)["evaluation_too_small"]["evidence"]
    assert found(capsys, *small, "--gain", "40") == {}
    finding = found(capsys, "--recipe", "lfm", "--static", "--gain", "7%")["evaluation_too_small"]
    assert finding["fix"] == "Evaluate with --n 250 --attempts 4."


def test_the_size_assumed_for_the_starter_test_set_is_its_size():
    assert len(load_tasks("starter:test").tasks) == BUILT_IN_TEST_TASKS["starter:test"]


def test_static_needs_no_torch_and_fetches_nothing(tmp_path):
    code = (
        "import sys; from harness_rl.trainer.cli import main; main(['doctor', '--recipe=lfm-reference', '--static']);"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    cache = {"HARNESS_RL_CACHE": str(tmp_path), "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | cache, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "1. critical: learning_rate" in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--recipe lfm-reference --static --strict", 1, ""),
        ("--recipe lmf --static", 2, "neither a recipe nor a file"),
        ("no-such-run", 2, "has no run.json"),
        ("run --recipe lfm", 2, "its own recipe"),
        ("--static --episodes 3", 2, "--episodes"),
        ("--episodes 0", 2, "--episodes"),
        ("--static --gain nan", 2, "--gain"),
        ("--static --gain 0", 2, "--gain"),
        ("--recipe lfm --static --set published_pass_rate=33.6", 2, "published_pass_rate"),
    ],
)
def test_exit_codes(capsys, arguments, code, message):
    with pytest.raises(SystemExit) as stop:
        main(["doctor", *arguments.split()])
    assert stop.value.code == code
    assert message in capsys.readouterr().err


def test_the_published_rate_is_the_lfm_recipes_and_may_change_on_a_continued_run(tmp_path):
    assert [load_recipe(name).published_pass_rate for name in ("lfm", "lfm-reference", "starter")] == [0.336] * 2 + [
        None
    ]
    FakeRun(tmp_path, recipe="starter")
    assert make_plan(None, ["published_pass_rate=0.5"], tmp_path).recipe.published_pass_rate == 0.5


@pytest.mark.parametrize("name", ["trackio", "tensorboard", "wandb"])
def test_a_missing_tracker_is_refused_before_the_run_has_a_folder(capsys, monkeypatch, tmp_path, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(SystemExit) as stop:
        main(["--recipe", "starter", "--set", f"report_to={name}", "--out", str(tmp_path / "run")])
    assert stop.value.code == 2
    assert f"`uv pip install {name}`" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(importlib.util.find_spec("wandb") is not None, reason="the real package would be found first")
def test_a_folder_of_logs_is_not_taken_for_the_package(monkeypatch, tmp_path):
    (tmp_path / "wandb").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError):
        require_trackers(["wandb"])
    (tmp_path / "wandb" / "__init__.py").touch()
    importlib.invalidate_caches()
    require_trackers(["wandb"])


def test_trackers_write_into_the_run_unless_the_user_chose(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"WANDB_PROJECT": "mine"})
    point_trackers_at(["tensorboard", "wandb"], tmp_path)
    assert os.environ["TENSORBOARD_LOGGING_DIR"] == str(tmp_path / "tensorboard")
    assert (os.environ["WANDB_DIR"], os.environ["WANDB_PROJECT"]) == (str(tmp_path), "mine")
