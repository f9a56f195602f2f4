"""`trainer launch hf-jobs`, with this whole project as the source, through the real client to a Hub on loopback."""

import io
import json
import re
import shlex
import subprocess
import sys
import tarfile
import threading
import time
import tomllib
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from uv import find_uv_bin

from harness_rl.common.errors import HarnessRLError, InputError
from harness_rl.rollout.records import RunRecord
from harness_rl.trainer import cli
from harness_rl.trainer.launch import hf_jobs, inside
from harness_rl.trainer.launch.job import RECIPE_VARIABLE, SECONDS_VARIABLE, STARTED_VARIABLE, TASKS_VARIABLE
from support.doctor import FakeRun
from support.hf_sandboxes import forward
from support.lfm_world import PROJECT, checkout, hub, lfm_model, start_job, world
from support.model_hub import Server
from support.publishing import trainer
from support.training import finish
from support.writable_hub import READ_TOKEN, TOKEN

__all__ = ["checkout", "hub", "lfm_model", "trainer", "world"]
REPO = "team/run"


def test_a_dry_run_calls_nobody_and_shows_what_is_then_sent(world, checkout, capsys):
    hub, template = world.hub, "packages/rollout/src/harness_rl/rollout/serving/templates/starter.jinja"
    options = {"repo": REPO, "namespace": "team", "overrides": [f"chat_template={template}", "tool_parser=hermes"]}
    hf_jobs(**options, recipe="lfm-reference", dry_run=True, json=True)
    assert tomllib.loads(json.loads(capsys.readouterr().out)["run_job"]["env"][RECIPE_VARIABLE])["save_minutes"] == 20
    hf_jobs(**options, dry_run=True, json=True)
    printed = capsys.readouterr().out
    assert hub.requests == []

    hf_jobs(**options)
    shown, (sent,), said = json.loads(printed), hub.jobs, capsys.readouterr().out
    assert TOKEN not in printed + said + json.dumps(sent | {"secrets": None})
    assert sent["secrets"] == {"HF_TOKEN": TOKEN} and sent["expose"]["portsPublic"] == [8000]
    tasks = sent["environment"].pop(TASKS_VARIABLE).removeprefix("/source/")
    names = {"dockerImage": "image", "environment": "env", "timeoutSeconds": "timeout"}
    for name in (*names, "command", "flavor", "volumes", "namespace"):
        assert sent[name] == shown["run_job"][names.get(name, name)]
    assert shown["billed_machine"].startswith("h200x2, paid by team. At most 6 h;") and "at most $36.00" in said
    assert shown["billed_sandboxes"].startswith("32 at once, paid by you, not by team;")
    wanted = {"sandbox": "hf-sandbox", "in_flight": 32, "chat_template": f"/opt/harness-rl/{template}"}
    assert wanted.items() <= tomllib.loads(sent["environment"][RECIPE_VARIABLE]).items()

    assert hub.private == {REPO, f"{REPO}-source"}
    source, sets = (
        tarfile.TarFile.open(fileobj=io.BytesIO(hub.files(f"{REPO}-source")[name])).getnames()
        for name in (shown["upload"]["name"], tasks)
    )
    assert len(source) > 300 and "uv.lock" in source and ".env" not in source
    assert sum(name.endswith("/task.toml") for name in sets) == 10
    assert "model.safetensors" not in hub.downloads
    assert (len(world.sandboxes.started), world.sandboxes.running) == (1, {})  # one task was tried first

    world.datasets.requests.clear()
    hf_jobs(**options)
    assert (len(hub.jobs), len(hub.commits)) == (2, 1)
    assert world.datasets.requests == {"api": 1, "resolvers": 1}  # by that sandbox, for its table


def test_a_run_of_the_first_release_is_launched_again_with_its_own_bonus(world, checkout, tmp_path, monkeypatch):
    released = checkout / "tests/release/recipes/lfm.toml"
    record = RunRecord.read(FakeRun(tmp_path / "run", "sandbox=hf-sandbox", recipe=str(released)).folder)
    monkeypatch.setattr("harness_rl.trainer.hub.repository.Listing.checkpoints", lambda _: {100: "checkpoint-100"})
    monkeypatch.setattr("harness_rl.trainer.hub.read_record", lambda *_: (record, None))
    monkeypatch.setattr("harness_rl.trainer.preflight.outcomes", lambda _: [])
    hf_jobs(repo=REPO)
    assert tomllib.loads(world.hub.jobs[0]["environment"][RECIPE_VARIABLE])["reward_options"] == {}


def test_the_documented_smoke_run_fits_its_hour(hub, checkout, capsys):
    page = (PROJECT / "docs/walkthroughs.md").read_text()
    (line,) = re.findall(r"uv run trainer (launch .*me/smoke.*--dry-run)", page)
    cli.main([*shlex.split(line), "--json"])
    shown = json.loads(capsys.readouterr().out)
    assert shown["run_job"]["timeout"] == 3600 and "launch it again" not in shown["billed_machine"]
    cli.main([*shlex.split(line), "--json", "--set=rows_per_step=40", "--set=groups_per_step=40"])
    assert "launch it again" in json.loads(capsys.readouterr().out)["billed_machine"]


def test_the_jobs_script_keeps_arguments_whole_and_knows_its_address(world, checkout, tmp_path, monkeypatch):
    world.hub.create(REPO)
    hf_jobs("watch", repo=REPO, overrides=["reward_key=$(touch x) y"])
    (tmp_path / "uv").write_text('#!/bin/sh\nprintf "%s\\n" "$HARNESS_RL_PROXY_URL" "$@"\n')
    (tmp_path / "uv").chmod(0o755)
    monkeypatch.setattr("support.lfm_world.find_uv_bin", lambda: tmp_path / "uv")
    world.sandboxes.env = {}
    address, *arguments = finish(start_job(world, tmp_path / "abc")).splitlines()
    assert address == "https://abc--8000.hf.jobs"
    assert arguments[-6:-1] == ["watch", REPO, "--n=100", "--concurrency=8", "--set=sandbox=hf-sandbox"]
    assert arguments[-1] == "--set=reward_key=$(touch x) y"

    from harness_rl.evaluator.cli import app

    _, *tokens = inside.command_line("watch", REPO, arguments[-4:])
    assert REPO in str(app.parse_args(tokens, exit_on_error=False)[1].arguments)


@pytest.fixture
def job_of(tmp_path, monkeypatch):
    """Runs a job whose trainer is this Python code."""

    def run(code):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(inside, "command_line", lambda *_: [sys.executable, "-c", code])
        return inside.main("train", REPO)

    return run


def test_training_is_told_to_save_before_the_time_limit(job_of, monkeypatch, tmp_path, capsys):
    def once_it_is_ready():
        while not (tmp_path / "ready").exists():
            time.sleep(0.01)
        return seconds_left()

    seconds_left = inside._seconds_left
    monkeypatch.setattr(inside, "_seconds_left", once_it_is_ready)
    monkeypatch.setenv(STARTED_VARIABLE, str(time.time() - 2700))
    monkeypatch.setenv(SECONDS_VARIABLE, "2700")
    code = "import signal, time; signal.signal(15, lambda *_: exit(143)); open('ready', 'w'); time.sleep(60); exit(1)"
    assert job_of(code) == 0 and "Launch it again" in capsys.readouterr().err


def test_a_failed_job_prints_the_logs_that_would_be_lost(job_of, tmp_path, capsys):
    (tmp_path / "runs/job/logs").mkdir(parents=True)
    (tmp_path / "runs/job/logs/server.log").write_bytes(b"loading\n" * 500 + b"\xff CUDA out of memory\n")
    assert job_of("pass") == 0 and capsys.readouterr().err == ""
    assert job_of("exit(1)") == 1
    said = capsys.readouterr().err
    assert "CUDA out of memory" in said and said.count("loading") == 59


def test_a_job_does_not_end_well_until_its_last_checkpoint_is_on_the_hub(job_of, trainer, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(inside, "_UPLOAD_WAIT_SECONDS", 0)
    hub.before = lambda path: 500 if "/commit/" in path else None
    assert "NOT up to date" in trainer.start(tmp_path / "runs/job", f"hub_repo={REPO}").said
    with pytest.raises(HarnessRLError, match="cannot write"):
        job_of("pass")
    statuses = [500] * 3
    hub.before = lambda path: statuses.pop() if "/commit/" in path and statuses else None
    assert job_of("pass") == 0 and hub.steps(REPO) == [0, 1, 2, 3]


def test_the_documented_image_has_the_workspace_and_no_secret(checkout, tmp_path):
    (image := tmp_path / "image").mkdir()
    for line in re.findall(r"^COPY (.+)", (PROJECT / "docs/gpu.md").read_text(), re.MULTILINE):
        *sources, target = line.split()
        subprocess.run(["cp", "-r", *sources, image / target], check=True)
    assert not list(image.rglob(".env"))
    export = [find_uv_bin(), "export", "--frozen", "--offline", "--no-dev", "--python", sys.executable]
    assert b"./packages/trainer" in subprocess.run(export, cwd=image, capture_output=True, check=True).stdout


def test_what_would_fail_in_the_job_is_refused_before_it_is_billed(world, checkout, monkeypatch):
    hub = world.hub
    hub.create(REPO)
    hub.create("team/open", private=False)
    (checkout / "chat.jinja").write_text("{{ messages }}")
    for options, message in [
        ({"repo": None}, "--repo OWNER/NAME"),
        ({"overrides": ["sandbox=local"]}, "inside a job's container"),
        ({"overrides": ["sandbox=e2b"]}, "no key but"),
        ({"overrides": ["chat_template=chat.jinja"]}, "git add"),
        ({"overrides": ["report_to=wandb"]}, "uv add wandb"),
        ({"overrides": ["tool_parser=lfm"], "dry_run": True}, "tool_parser"),
        ({"overrides": ["tasks.test=smoldata:train"], "dry_run": True}, "held out"),
        ({"overrides": ["tool_parser=hermes", "lora.targets=qproj"]}, "(?s)q_proj.*Set tool_parser=lfm2"),
        ({"overrides": ["trainer_gpus=2"]}, "need 3 GPUs"),
        ({"overrides": ["row_tokens=100000000"], "flavor": "t4-small"}, "GPU 0 has 16.0 of 16.0 GiB"),
        ({"overrides": ["tasks.train=examples/own_everything/tasks"]}, "names no docker_image"),
        ({"flavor": "h200x3"}, "did you mean"),
        ({"flavor": "cpu-upgrade"}, "needs a GPU"),
        ({"timeout": "soon"}, "timeout"),
        ({"sandboxes": 0}, "at least 1"),
        ({"n": 5}, "no effect"),
        ({"kind": "evaluate"}, "no checkpoint"),
        ({"repo": "team/open"}, "is public"),
    ]:
        with pytest.raises(InputError, match=message):
            hf_jobs(**{"repo": REPO} | options)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="brief cannot be imported"):
        patch.chdir(checkout / "examples/own_everything")
        patch.syspath_prepend(checkout / "examples/own_everything")
        patch.delitem(sys.modules, "brief", raising=False)
        hf_jobs(repo=REPO, overrides=["reward=brief:reward", "reward_options.cost_per_token=1"], dry_run=True)
    del sys.modules["brief"]
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"harness: .*fenced cannot be"):
        patch.chdir(checkout / "examples/own_harness")
        patch.syspath_prepend(checkout / "examples/own_harness")
        patch.delitem(sys.modules, "fenced", raising=False)
        hf_jobs(repo=REPO, overrides=['more_harnesses=["fenced:Fenced"]'], dry_run=True)
    del sys.modules["fenced"]
    with monkeypatch.context() as patch, pytest.raises(InputError, match="token"):
        patch.setenv("HF_TOKEN", READ_TOKEN)
        hf_jobs(repo=REPO)
    assert world.datasets.downloads == world.sandboxes.started == []

    hub.before = lambda path: 402 if path == "/api/jobs/me" else None
    with pytest.raises(HarnessRLError, match=r"no shell episode could be played.*402"):
        hf_jobs(repo=REPO, namespace="team")
    (checkout / "packages/reward/src/new.py").touch()
    with pytest.raises(InputError, match=r"new\.py, which git does not track"):
        hf_jobs(repo=REPO)
    assert (hub.jobs, hub.commits) == ([], [])


def test_the_hub_and_its_sandboxes_are_reached_through_a_company_proxy(world, checkout, monkeypatch):
    passed = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            passed.append(urlsplit(self.path).path)
            forward(self, world.hub.url, self.rfile.read(int(self.headers.get("Content-Length", 0))))

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with Server(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        for name in ("no_proxy", "NO_PROXY", "http_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTP_PROXY", f"http://me:password@127.0.0.1:{proxy.server_port}")
        huggingface_hub.close_session()
        hf_jobs(repo=REPO)
        proxy.shutdown()
    assert {"/api/jobs/me", "/storage/object", "/sandbox1--49983.jobs/v1/exec"} <= set(passed)
    assert "password" not in json.dumps([world.hub.jobs, world.sandboxes.started, world.sandboxes.commands])
    with pytest.raises(HarnessRLError, match="through the proxy in HTTP_PROXY") as error:
        hf_jobs(repo=REPO)
    assert "password" not in str(error.value)
