"""Ray looks for a public route and for cloud metadata when it starts, so it runs where there is only loopback."""

import os
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from pydantic import ValidationError

from harness_rl.rollout import EpisodeSettings, prepare
from harness_rl.sandbox_prep.programs import buildah_binary
from support.registry import make_images


@pytest.mark.slow
@pytest.mark.timeout(1800)  # five tests in one
def test_on_a_real_cluster():
    prepare(EpisodeSettings())  # while there is a network
    with suppress(pytest.skip.Exception):  # the one test that needs them will skip
        make_images()
        buildah_binary()
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    inner = [sys.executable, "-m", "pytest", "-n0", "-x", Path(__file__).with_name("offline.py")]
    variables = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex()}
    command = [*apart, "bash", "-c", '"$@"; exit', "init", *inner]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("settings", [{"ray": "http://head:8265"}, {"ray": "head"}, {"ray": "auto", "sandbox": "e2b"}])
def test_a_setting_that_cannot_work_is_refused(settings):
    with pytest.raises(ValidationError, match="ray"):
        EpisodeSettings(**settings)
