"""Other people's tasks, as a user with no root and no subuid range runs them. apt and pip reach their registries."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from harness_rl.rollout.harnesses.opencode import opencode_binary
from harness_rl.rollout.records import read_episode, read_metrics
from support.episodes import tool_results
from support.images import new_cache
from support.registry import add_image
from support.small_lfm import small_lfm
from support.task_sets import make_task

pytestmark = pytest.mark.slow

GRADE = "if {}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"
FIX = "sed -i s/min/max/ /srv/code/largest.py"
BUG = {
    "environment/Dockerfile": "FROM python:3.12-slim\nRUN pip install pytest\nWORKDIR /srv/code\nCOPY largest.py .\n",
    "environment/largest.py": "def largest(numbers):\n    return min(numbers)\n",
    "tests/test_it.py": "from largest import largest\n\ndef test_it():\n    assert largest([1, 3, 2]) == 3\n",
    "tests/test.sh": "#!/bin/bash\n" + GRADE.format("python -m pytest /tests/test_it.py >&2"),
    "solution/solve.sh": f"#!/bin/bash\n{FIX}\n",
}
TERMINAL_BENCH = {
    "task.toml": 'version = "1.0"\n[verifier]\ntimeout_sec = 900.0\n[environment]\nmemory = "2G"\nstorage = "10G"\n',
    "environment/Dockerfile": """\
FROM ubuntu:24.04
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y --no-install-recommends jq && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir tabulate==0.9.0
RUN useradd -m analyst
COPY --chown=analyst:analyst orders.json /app/
WORKDIR /app
CMD ["bash"]
""",
    "environment/orders.json": '[{"units": 3}, {"units": 4}]',
    "solution/solve.sh": "#!/bin/bash\njq 'map(.units) | add' orders.json | tabulate -f plain > total.txt\n",
    "tests/test_outputs.py": "def test_total():\n    assert open('/app/total.txt').read().strip() == '7'\n",
    "tests/test.sh": "#!/bin/bash\napt-get update && apt-get install -y file && pip install pytest==8.4.1\n"
    + GRADE.format("file /app/total.txt >&2 && pytest /tests/test_outputs.py >&2"),
}
RECIPE = """\
extends = "starter"
model = "model"
chat_template = "none"
tool_parser = "lfm2"
harness = "opencode"
context_length = 4096
max_model_calls = 2
steps = 1
group_size = 4
groups_per_step = 1
in_flight = 2
tasks = {train = "train", validation = "none", test = "test"}
warm_start = {examples = 0}
"""


@pytest.fixture(scope="module")
def user(registry, tmp_path_factory):
    """Runs one of our commands in a project's folder, with a cache that has no images."""
    opencode_binary()
    folder = tmp_path_factory.mktemp("project")
    cache = new_cache(folder / "cache")
    variables = {"HARNESS_RL_CACHE": str(cache), "CONTAINERS_REGISTRIES_CONF": str(registry.conf), "USER": "someone"}
    nobody_special = [] if os.geteuid() else ["unshare", "--map-user=4321", "--map-group=4321"]

    def run(program, *arguments, code=0):
        command = [*nobody_special, Path(sys.executable).with_name(program), *arguments]
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    run.folder = folder
    return run


def grades(checked):
    (task,) = json.loads(checked.stdout)["tasks"]
    return task["grades"]


def test_a_pytest_task_is_trained_on_evaluated_and_checked(user):
    for split in ("train", "test"):
        make_task(user.folder / split / f"bug-{split}", files=BUG)
    commands = [f"{change}; ls /etc/debian_version" for change in (FIX, "true")]
    small_lfm(user.folder / "model", [f"bash(command={each!r}, description='Work')" for each in commands])
    (user.folder / "recipe.toml").write_text(RECIPE)

    trained = user("trainer", "--recipe", "recipe.toml", "--out", "runs/one")
    assert trained.stderr.index("RUN commands have the network") < trained.stderr.index("Building")
    episodes = list(map(read_episode, (user.folder / "runs/one/episodes").glob("*.json*")))
    assert {episode.grade for episode in episodes if not episode.failure} == {0, 1}
    assert {text for episode in episodes for text in tool_results(episode)} == {"/etc/debian_version\n"}
    assert read_metrics(user.folder / "runs/one")[0]["grad_norm"] > 0

    evaluated, checked = user("evaluator", "--json"), user("sandbox-prep", "check", "test", "--run", "--json")
    assert json.loads(evaluated.stdout)["b"]["graded"] == 1
    assert grades(checked) == {"solution": 1, "nothing": 0}
    assert "Building" not in evaluated.stderr + checked.stderr


def test_harbors_own_template_runs(user, tmp_path):
    from harbor.cli.init import _init_task

    _init_task("someone/template", user.folder)
    (user.folder / "template/instruction.md").write_text("Do nothing.")  # which Harbor leaves empty
    dockerfile = (user.folder / "template/tests/Dockerfile").read_text()
    with tarfile.open(tmp_path / "uv.tar", "w", dereference=True) as layer:
        layer.add(find_uv_bin(), "uv")
    add_image([dockerfile.partition("--from=ghcr.io/")[2].split()[0]], [tmp_path / "uv.tar"])
    # Its one test is a placeholder that always passes, which `check` objects to.
    assert grades(user("sandbox-prep", "check", "template", "--run", "--json", code=2)) == {"solution": 1, "nothing": 1}


def test_a_verifier_that_installs_its_tools_passes_with_the_network(user):
    make_task(user.folder / "orders", files=TERMINAL_BENCH)
    assert "--network verifier" in user("sandbox-prep", "check", "orders", code=2).stdout
    checked = user("sandbox-prep", "check", "orders", "--run", "--json", "--network", "verifier")
    assert grades(checked) == {"solution": 1, "nothing": 0}
