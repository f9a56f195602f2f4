"""One HF Job, as the arguments of `huggingface_hub.run_job`."""

import re
from dataclasses import dataclass
from typing import Any

import huggingface_hub as hf

from harness_rl.rollout.settings import LISTEN_VARIABLE, URL_VARIABLE
from harness_rl.sandbox_prep.errors import InputError
from harness_rl.trainer.launch.checkout import JOB_ROOT

RECIPE_VARIABLE = "HARNESS_RL_JOB_RECIPE"

_PORT = 8000
_SOURCE = "/source"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
# Whatever the user wrote arrives in "$@" or in a variable, and never in this text.
_SCRIPT = f"""set -eu
mkdir -p {JOB_ROOT} && cd {JOB_ROOT}
tar -xzf "{_SOURCE}/$1" && shift
command -v uv >/dev/null || python3 -m pip install --quiet uv
export {URL_VARIABLE}="https://${{JOB_ID}}--{_PORT}.hf.jobs"
exec uv run --locked --no-dev python -m harness_rl.trainer.launch.inside "$@"
"""


@dataclass(frozen=True)
class Job:
    kind: str
    repository: str
    arguments: list[str]
    """For the `trainer` or `evaluator` command in the job."""
    recipe: str | None
    archive: str
    image: str
    flavor: str
    timeout: str
    namespace: str | None

    @property
    def source_repository(self) -> str:
        """Apart from the run's, which may be public."""
        return f"{self.repository}-source"

    def request(self, token: str) -> dict[str, Any]:
        environment = {LISTEN_VARIABLE: f"0.0.0.0:{_PORT}", "PYTHONUNBUFFERED": "1"}
        return {
            "image": self.image,
            "command": ["bash", "-c", _SCRIPT, "job", self.archive, self.kind, self.repository, *self.arguments],
            "env": environment | ({RECIPE_VARIABLE: self.recipe} if self.recipe else {}),
            "secrets": {"HF_TOKEN": token},
            "flavor": self.flavor,
            "timeout": _seconds(self.timeout),
            "name": re.sub(r"[^\w-]", "-", f"{self.kind}-{self.repository.partition('/')[2]}")[:60],
            "volumes": [hf.Volume(type="model", source=self.source_repository, mount_path=_SOURCE)],
            # Sandboxes have no token for the Hub. The proxy admits only a running episode's key.
            "expose_public": [_PORT],
            "namespace": self.namespace,
        }


def _seconds(timeout: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", timeout)
    if not match or (seconds := round(float(match[1]) * _SECONDS[match[2]])) < 1:
        raise InputError(f'--timeout takes a time such as 90m, 6h or 3d, not "{timeout}"')
    return seconds
