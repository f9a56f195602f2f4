"""Real training runs that take seconds: a tiny model, and tasks that it can learn by heart."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from harness_rl.sandbox_prep.solutions import STEP_BY_STEP
from support.episodes import answer_task
from support.models import tiny_llama

_ANY_ANSWER = "#!/bin/bash\n[ -s /workdir/answer.txt ]; echo $((1 - $?)) > /logs/verifier/reward.txt\n"
RECIPE = """\
extends = "starter"
model = "model"
engine = "cpu"
chat_template = "none"
tool_parser = "lfm2"
context_length = 512
max_output_tokens = 48
max_model_calls = 2
harness = "shell"
steps = 2
save_steps = 2
group_size = 4
in_flight = 4
learning_rate = 3e-4
task_sampling = "uniform"

[tasks]
train = "tasks"
validation = "none"
test = "held-out"

[lora]
rank = 16

[warm_start]
examples = 4
epochs = 150
learning_rate = 3e-3
"""


def write_project(folder):
    """A user's folder: a model, four Harbor tasks, a copy of them to evaluate on, and a recipe.

    All tasks read alike. Two accept only 1, and two accept anything but are demonstrated with 2, so the warm start
    leaves a choice of which RL can learn the better side.
    """
    model = tiny_llama(folder / "model", initializer_range=0.15)
    # The harness's system prompt would be most of what so small a model reads.
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("in messages %}", "in messages if message.role != 'system' %}"))
    for number, answer in enumerate("1122"):
        files = {"solution/solve.sh": f"{STEP_BY_STEP}\necho {answer} >answer.txt\n", "tests/expected.txt": "1"}
        answer_task(
            folder / "tasks" / f"task-{number}",
            "Go.",
            files | ({"tests/test.sh": _ANY_ANSWER} if answer == "2" else {}),
        )
    shutil.copytree(folder / "tasks", folder / "held-out")
    (folder / "tiny.toml").write_text(RECIPE)
    return folder


def start(folder, command, *arguments):
    program = Path(sys.executable).with_name(command)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return psutil.Popen([program, *map(str, arguments)], cwd=folder, **pipes)


def finish(process, code=0):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        if process.poll() is None:
            process.kill()
    assert process.returncode == code, output
    assert "Traceback" not in output, output
    return output


def json_of(folder, command, *arguments):
    """What a command prints on stdout with --json, which must be nothing else."""
    program = Path(sys.executable).with_name(command)
    done = subprocess.run([program, *map(str, arguments), "--json"], cwd=folder, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def wait_until(condition, process, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.stdout.read()
        if time.monotonic() > deadline:
            process.kill()
            raise AssertionError(f"gave up waiting:\n{process.stdout.read()}")
        time.sleep(0.05)
