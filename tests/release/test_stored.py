"""What users stored with release 57d7d8d opens whole. Never make the archive again to get these to pass."""

import html
import json
import select
import shutil
import socket
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from harness_rl.common.errors import InputError
from harness_rl.evaluator.pages.viewer import make_app
from harness_rl.rollout.records import RunRecord, list_checkpoints, read_episode, read_metrics
from harness_rl.sandbox_prep import load_tasks
from harness_rl.sandbox_prep.programs import bubblewrap_binary
from harness_rl.trainer import cli
from harness_rl.trainer.config.loader import load_recipe
from harness_rl.trainer.config.plan import make_plan
from support.doctor import FakeRun
from support.evaluations import evaluator
from support.release import WRITTEN_IN, unpack_stored
from support.training import finish, json_of, start


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack_stored(tmp_path)


def holds(now, stored):
    """Whether every stored value is still there. New fields may have joined them."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items() if key != "format")
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


def test_its_records_are_read_whole(project):
    run = project / "run"
    stored = json.loads((run / "run.json").read_text().replace(WRITTEN_IN, str(project)))
    assert holds(RunRecord.read(run).model_dump(mode="json"), stored)
    assert holds(read_metrics(run), [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()])
    episodes = list(run.glob("**/episodes/*.json"))
    assert len(episodes) == 24
    for path in episodes:
        assert holds(read_episode(path).model_dump(mode="json"), json.loads(path.read_bytes()))


def test_its_task_sets_load_with_their_digests(project, monkeypatch):
    monkeypatch.setenv("HARNESS_RL_CACHE", str(project / "cache"))
    found = {name: load_tasks(name) for name in ("own", "fruit", "./tasks")}
    assert {name: (len(each.tasks), each.digest[:12]) for name, each in found.items()} == {
        "own": (4, "48d9df003eec"),
        "fruit": (2, "3f6cac6ce36e"),
        "./tasks": (4, "48d9df003eec"),
    }


def test_its_recipe_means_what_it_meant(project, capsys):
    """It tests on its training tasks, which is refused for a new run but not for one that has begun."""
    cli.main(["--resume", "run", "--dry-run", "--json"])
    from_file = load_recipe("tiny.toml", ["context_length=200"]).model_dump(mode="json")
    stored = RunRecord.read(project / "run").recipe
    for now in (json.loads(capsys.readouterr().out), from_file):
        assert {key: value for key, value in stored.items() if not holds(now[key], value)} == {}


@pytest.mark.parametrize("name", ["lfm", "starter-long"])
def test_the_command_that_began_a_run_continues_it_although_the_bundled_recipe_has_changed(tmp_path, name):
    began = FakeRun(tmp_path, recipe=str(Path(__file__).with_name("recipes") / f"{name}.toml")).recipe
    continued = make_plan(name, [], tmp_path).recipe
    assert continued.model_copy(update={"save_minutes": None}) == began != load_recipe(name)
    with pytest.raises(InputError, match="seed was 42, now 1"):
        make_plan(name, ["seed=1"], tmp_path)


def test_its_evaluation_gives_the_same_result_without_playing_again(project):
    result = evaluator("--run", "run", "--attempts", 2, "--json")
    assert result.code == 0 and "playing" not in result.err
    assert [(result.json[side]["graded"], result.json[side]["pass_rate"]) for side in "ab"] == [(8, 0.375), (8, 0.75)]
    assert result.json["paired"]["p_value"] == pytest.approx(0.5)


def test_its_run_is_compared_with_one_of_another_seed(project):
    shutil.copytree(project / "run", project / "again")
    for name, old, new in (
        ("run.json", '"seed": 42', '"seed": 7'),
        ("eval/checkpoint-2/evaluation.json", '"weights": "', '"weights": "0'),
    ):
        path = project / "again" / name
        path.write_text(path.read_text().replace(old, new))
    [recipe] = evaluator("compare", "run", "again", "--json").json["recipes"]
    assert ([run["seed"] for run in recipe["runs"]], recipe["gain"]["paired"]["difference"]) == ([42, 7], 0.375)


def test_it_opens_in_the_report_and_the_viewer(project):
    assert evaluator("report", "run").code == 0
    page = (project / "run/report.html").read_text()
    assert all(text in page for text in ("37.5%", "75.0%", "training episodes"))
    viewer = TestClient(make_app(project / "run"), base_url="http://127.0.0.1")
    for shelf, folder in (("training", "run/episodes"), ("checkpoint-2", "run/eval/checkpoint-2/episodes")):
        listing, files = viewer.get("/", params={"shelf": shelf}).text, sorted((project / folder).iterdir())
        assert all(file.name in listing for file in files)
        assert "answer.txt" in html.unescape(
            viewer.get("/episode", params={"shelf": shelf, "file": files[0].name}).text
        )


def test_it_exports(project):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    cli.main(["export", "run", "merged", "--merged"])
    ids = torch.arange(6, 60)[None]
    base = AutoModelForCausalLM.from_pretrained("model")
    untrained = base(ids).logits
    trained = PeftModel.from_pretrained(base, "run/checkpoints/checkpoint-2")(ids).logits
    assert torch.allclose(AutoModelForCausalLM.from_pretrained("merged")(ids).logits, trained, atol=1e-3)
    assert not torch.allclose(untrained, trained, atol=0.1)
    assert "75.0%" in (project / "merged/README.md").read_text()
    cli.main(["export", "run", "adapter"])
    base = json.loads((project / "adapter/adapter_config.json").read_bytes())["base_model_name_or_path"]
    assert base == str(project / "model")


@pytest.mark.slow
def test_it_takes_another_step_and_is_evaluated_behind_a_company_proxy(project, monkeypatch):
    import torch

    bubblewrap_binary()  # Any download comes before the proxy.
    run, earlier = project / "run", read_metrics(project / "run")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert "from step 2" in finish(start(project, "trainer", "--resume", "run", "--steps", 3))
        result = json_of(project, "evaluator", "--run", "run", "--attempts", 2)
        assert select.select([proxy], [], [], 0)[0] == []

    *kept, new = read_metrics(run)
    assert kept == earlier and new["step"] == 3 and new["grad_norm"] > 0
    optimizer = torch.load(list_checkpoints(run)[3] / "optimizer.pt")
    assert {float(state["step"]) for state in optimizer["state"].values()} == {3}
    assert (result["a"]["pass_rate"], result["b"]["name"], result["b"]["graded"]) == (0.375, "checkpoint-3", 8)
