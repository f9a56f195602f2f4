"""Caches for images that come from the tests' registry. They must never get into the user's own, under real names."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness_rl.common.storage import cache_dir
from harness_rl.sandbox_prep.images.build import build_images
from harness_rl.sandbox_prep.images.network import CLOSED
from harness_rl.sandbox_prep.programs import bubblewrap_binary, buildah_binary
from support import sandbox

# CMD is more than the host's programs can stand in for.
IN_DEBIAN = "FROM python:3.12-slim\nCMD bash"
IN_TINY = "FROM alpine:3\nCMD sh"


def new_cache(folder):
    """With no images, but with the programs that have been fetched."""
    bubblewrap_binary(), buildah_binary()
    folder.mkdir(exist_ok=True)
    (folder / "programs").symlink_to(cache_dir() / "programs")
    return folder


@pytest.fixture(scope="session")
def image_cache(registry, tmp_path_factory):
    return new_cache(tmp_path_factory.mktemp("image-cache"))


@pytest.fixture
def with_images(image_cache, registry, monkeypatch):
    """Short image names lead to the tests' registry, and what is built is kept for the session."""
    monkeypatch.setenv("HARNESS_RL_CACHE", str(image_cache))
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(registry.conf))
    return image_cache


@pytest.fixture(params=["host", "image"])
def ground(request, monkeypatch, tmp_path):
    """Runs a test twice: with `write_task`'s tasks on the host's programs, and in an image."""
    if request.param == "image":
        request.getfixturevalue("with_images")
        monkeypatch.setattr(sandbox, "BASE", IN_DEBIAN)
        build_images([sandbox.write_task(tmp_path / "built first")], CLOSED)
    return request.param


def run_apart(test_file):
    """Run a file of tests in namespaces of their own, where no route leads out."""
    if not shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("hosts of our own are made with `ip`, from iproute2")
    apart = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
    command = [*apart, "bash", "-c", '"$@"; exit', "init", sys.executable, "-m", "pytest", "-n0", test_file]
    variables = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def mounted(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)
    try:
        yield Path(arguments[-1])
    finally:
        subprocess.run(["umount", "--lazy", arguments[-1]], check=True)
