"""`trainer launch hf-jobs`, through the real client to a Hub on loopback."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tomllib

import pytest

from harness_rl.sandbox_prep.errors import HarnessRLError, InputError
from harness_rl.trainer.launch import hf_jobs, inside
from harness_rl.trainer.launch.job import RECIPE_VARIABLE
from harness_rl.trainer.recipe_loader import load_recipe
from support.writable_hub import READ_TOKEN, TOKEN

REPO = "team/run"
pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    root = tmp_path / "my checkout"
    root.mkdir()
    for name in ("uv.lock", "chat.jinja", ".env"):
        (root / name).write_text(name)
    subprocess.run("git init -q && git add uv.lock chat.jinja", shell=True, cwd=root, check=True)
    monkeypatch.chdir(root)
    return root


def test_a_dry_run_calls_nobody_and_shows_what_is_then_sent(hub, capsys):
    options = {"repo": REPO, "steps": 20, "sandboxes": 5, "overrides": ["chat_template=chat.jinja"]}
    hf_jobs(**options, dry_run=True, json=True)
    printed = capsys.readouterr().out
    assert hub.requests == []
    hf_jobs(**options)
    shown, (sent,) = json.loads(printed), hub.jobs
    assert TOKEN not in printed + capsys.readouterr().out + json.dumps(sent | {"secrets": None})
    assert sent["secrets"] == {"HF_TOKEN": TOKEN}
    names = {"dockerImage": "image", "environment": "env", "timeoutSeconds": "timeout"}
    for name in (*names, "command", "flavor", "volumes"):
        assert sent[name] == shown["run_job"][names.get(name, name)]
    assert shown["billed_sandboxes"].startswith("5 at once")
    recipe = tomllib.loads(sent["environment"][RECIPE_VARIABLE])
    wanted = {"sandbox": "hf-sandbox", "in_flight": 5, "steps": 20, "chat_template": "/opt/harness-rl/chat.jinja"}
    assert wanted.items() <= recipe.items()
    assert hub.private == {REPO, f"{REPO}-source"}
    with tarfile.open(fileobj=io.BytesIO(hub.files(f"{REPO}-source")[shown["upload"]["name"]])) as archive:
        assert archive.getnames() == ["chat.jinja", "uv.lock"]
    hf_jobs(**options)
    assert (len(hub.jobs), len(hub.commits)) == (2, 1)


def test_the_jobs_script_unpacks_the_checkout_and_keeps_arguments_whole(hub, tmp_path):
    hub.create(REPO)
    hf_jobs("watch", repo=REPO, overrides=["reward_key=$(touch x) y"])
    (tmp_path / "uv").write_text('#!/bin/sh\nprintf "%s\\n" "$HARNESS_RL_PROXY_URL" "$(ls)" "$@"\n')
    (tmp_path / "uv").chmod(0o755)
    command = hub.jobs[0]["command"]
    command[2] = command[2].replace("/opt/harness-rl", str(tmp_path / "job"))
    command[2] = command[2].replace("/source/", f"{hub.folders[f'{REPO}-source']}/")
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "JOB_ID": "abc"}
    said = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout.splitlines()
    assert said[:3] == ["https://abc--8000.hf.jobs", "chat.jinja", "uv.lock"]
    assert said[-6:] == ["watch", REPO, "--n=100", "--concurrency=8", "--set=sandbox=hf-sandbox", said[-1]]
    assert said[-1] == "--set=reward_key=$(touch x) y"


def test_a_job_resumes_when_the_repository_has_a_checkpoint(hub, monkeypatch):
    hf_jobs(repo=REPO)
    monkeypatch.setenv(RECIPE_VARIABLE, hub.jobs[0]["environment"][RECIPE_VARIABLE])
    assert "--resume" not in inside.command_line("train", REPO, [])
    assert load_recipe("job.toml").hub_repo == REPO
    (hub.folders[REPO] / "checkpoints/checkpoint-4").mkdir(parents=True)
    (hub.folders[REPO] / "checkpoints/checkpoint-4/adapter_config.json").write_text("{}")
    assert inside.command_line("train", REPO, [])[-2:] == ["--resume", f"hf://{REPO}"]


@pytest.mark.parametrize("kind", ["train", "evaluate", "watch"])
def test_the_commands_take_what_a_job_gives_them(hub, monkeypatch, kind):
    from harness_rl.evaluator.cli import app as evaluator
    from harness_rl.trainer.cli import app as trainer

    hub.create(REPO)
    monkeypatch.setenv(RECIPE_VARIABLE, "")
    arguments = [] if kind == "train" else ["--n=9", "--concurrency=8", "--set=sandbox=hf-sandbox"]
    _, *tokens = inside.command_line(kind, REPO, arguments)
    _, bound, _ = (trainer if kind == "train" else evaluator).parse_args(tokens, exit_on_error=False)
    assert ("job.toml" if kind == "train" else REPO) in str(bound.arguments)


def test_an_evaluations_result_goes_to_the_repository(hub, monkeypatch):
    hub.create(REPO)
    monkeypatch.setenv("JOB_ID", "abc")
    monkeypatch.setattr(inside, "command_line", lambda *_: [sys.executable, "-c", "print('{}')"])
    assert inside.main("evaluate", REPO) == 0
    assert hub.files(REPO)["eval/job-abc.json"] == b"{}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repo": None}, "--repo OWNER/NAME"),
        ({"overrides": ["sandbox=local"]}, "inside a job's container"),
        ({"overrides": ["chat_template=.env"]}, "git add"),
        ({"recipe": "starter"}, "names no docker_image"),
        ({"timeout": "soon"}, "timeout"),
        ({"sandboxes": 0}, "at least 1"),
        ({"n": 5}, "no effect"),
        ({"kind": "evaluate"}, "no checkpoint"),
        ({"repo": "team/open"}, "is public"),
    ],
)
def test_what_would_fail_in_the_job_is_refused_before_it_is_billed(hub, options, message):
    hub.create(REPO)
    hub.create("team/open", private=False)
    with pytest.raises(InputError, match=message):
        hf_jobs(**{"repo": REPO} | options)
    assert (hub.jobs, hub.commits) == ([], [])


def test_a_token_that_cannot_write_starts_nothing(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    with pytest.raises(HarnessRLError, match="token"):
        hf_jobs(repo=REPO)
    assert hub.jobs == []
