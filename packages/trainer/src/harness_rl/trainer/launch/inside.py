"""What runs in a job: `KIND REPOSITORY ARGUMENT...`. Its disk is lost when it ends, so all results go to the Hub."""

import os
import subprocess
import sys
from pathlib import Path

from harness_rl.sandbox_prep.errors import exit_on_error
from harness_rl.trainer.hub.repository import PREFIX, Repository
from harness_rl.trainer.launch.job import RECIPE_VARIABLE


def command_line(kind: str, repository: str, arguments: list[str]) -> list[str]:
    programs = Path(sys.executable).parent
    if kind == "watch":
        return [str(programs / "evaluator"), "watch", repository, "--push", *arguments]
    if kind == "evaluate":
        return [str(programs / "evaluator"), "--run", repository, "--json", *arguments]
    Path("job.toml").write_text(os.environ[RECIPE_VARIABLE], encoding="utf-8")
    resume = ["--resume", PREFIX + repository] if Repository(repository).listing().checkpoints() else []
    return [str(programs / "trainer"), "--recipe", "job.toml", "--out", "runs/job", *resume, *arguments]


def main(kind: str, repository: str, *arguments: str) -> int:
    command = command_line(kind, repository, list(arguments))
    if kind != "evaluate":
        os.execv(command[0], command)  # so that the job's SIGTERM reaches it
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    sys.stdout.buffer.write(done.stdout)
    if done.stdout:
        hub = Repository(repository)
        hub.commit("Add an evaluation", None, {f"eval/job-{os.environ['JOB_ID']}.json": done.stdout})
    return done.returncode


if __name__ == "__main__":
    with exit_on_error():
        sys.exit(main(*sys.argv[1:]))
