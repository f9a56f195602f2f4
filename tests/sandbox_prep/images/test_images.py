"""Real builds from a real registry, and sandboxes in the result. `ground` repeats the sandbox's own tests in one."""

import json
import os
from pathlib import Path

import pytest

from harness_rl.common.errors import InputError
from harness_rl.rollout import EpisodeSettings, prepare
from harness_rl.rollout.harnesses.opencode import opencode_binary
from harness_rl.rollout.testing import play_commands
from harness_rl.sandbox_prep.images import store
from harness_rl.sandbox_prep.images.bases import bases
from harness_rl.sandbox_prep.images.build import build_images, sources_of
from harness_rl.sandbox_prep.images.network import CLOSED, Network
from harness_rl.sandbox_prep.local import grade_with
from support.episodes import SOLVE, answer_task, play, tool_results
from support.images import IN_DEBIAN, IN_TINY, new_cache, run_apart
from support.sandbox import output, running, write_task

SHELL_TEST = {"tests/test.sh": "#!/bin/bash\n[[ $(<answer.txt) != 42 ]]; echo $? > /logs/verifier/reward.txt"}


@pytest.fixture
def cold(registry, tmp_path, monkeypatch, request):
    """`sandbox-prep`, with a cache that has no images."""
    new_cache(tmp_path / "cache")
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(registry.conf))
    return request.getfixturevalue("prep")


@pytest.mark.parametrize(
    ("change", "network", "needs"),
    [
        ({}, "none", []),
        ({"dockerfile": "ENV A=1\nCOPY Dockerfile /usr/local/bin/"}, "none", []),
        ({"files": {"environment/Dockerfile": None}, "toml": "environment.docker_image = 'debian:12'"}, "none", []),
        ({}, "verifier", ["environment"]),
        ({"base": "FROM node:20"}, "none", ["environment, if it can be had"]),
        *(
            ({"dockerfile": line}, "none", ["environment"])
            for line in ("run a", "USER a", "FROM a", "COPY --from=a /a /a", "COPY * /usr/bin/", "ARG A\nCOPY $A/b /")
        ),
        ({"dockerfile": "COPY . .", "files": {"environment/.dockerignore": "x"}}, "none", ["environment"]),
        ({"dockerfile": "RUN a", "toml": "environment.docker_image = 'a/b'"}, "none", ["a/b"]),
        ({"files": {"environment/Dockerfile": None}, "toml": "environment.docker_image = 'a/b'"}, "none", ["a/b"]),
        ({"shape": "separate", "files": {"tests/Dockerfile": "FROM debian\nRUN b"}}, "none", ["tests"]),
        ({"toml": "verifier.environment.docker_image = 'a/c'"}, "none", ["a/c"]),
    ],
)
def test_which_images_a_task_needs(tmp_path, change, network, needs):
    sources = sources_of([write_task(tmp_path, **change)], Network(network)).get(tmp_path, {}).values()
    assert [f"{s.reference or s.context.name}{', if it can be had' * s.optional}" for s in sources] == needs


def test_bases_are_read_as_docker_reads_them():
    dockerfile = (
        "ARG V=3.12\nARG IMAGE=python:${V}-slim\nFROM --platform=linux/amd64 $IMAGE AS Build\nFROM scratch\n"
        "FROM build\nCOPY --from=0 /a /a\nCOPY --chown=1 --from=host.test:5000/a/b:1 /a /a\n"
        "RUN --mount=type=bind,from=owner/tool,target=/t make --from=not-an-image"
    )
    assert bases(dockerfile) == ["docker.io/library/python:3.12-slim", "host.test:5000/a/b:1", "docker.io/owner/tool"]
    for name in ("oci-archive:/etc/passwd", "dir:/home", "$UNSET"):
        with pytest.raises(ValueError, match="not the name of an image"):
            bases(f"FROM {name}")


def test_images_are_built_once_shared_listed_and_pruned(cold):
    def task(name, text):
        lines = "COPY data /data\nRUN cp -r /data /copy"
        return write_task(Path("set", name), base=IN_TINY, dockerfile=lines, files={"environment/data/.git/a": text})

    task("a", "1"), task("b", "1"), task("c", "2"), write_task(Path("set/plain"))
    built = cold("build", "set")
    assert (built.code, built.out) == (0, "Images ready: 2 of 2. Tasks: 4.\n"), built.err
    assert built.err.count("Building") == 2
    os.utime("set/a/environment/data/.git/a")
    assert cold("build", "set").err == ""
    images = [store.find(row["key"]) for row in json.loads(cold("images", "--json").out)["images"]]
    assert sorted((image.root / "copy/.git/a").read_text() for image in images) == ["1", "2"]
    assert len({(image.root / "bin/busybox").stat().st_ino for image in images}) == 1
    assert images[0].key in cold("images").out

    os.utime(images[0].folder / "image.json", (0, 0))
    assert cold("prune").out == "Images deleted: 1. Kept: 1.\n" and not images[0].folder.exists()
    in_use = images[1].hold()
    assert cold("prune", "--days", 0).out == "Images deleted: 0. Kept: 1.\n"
    os.close(in_use)
    assert cold("prune", "--days", 0).out == "Images deleted: 1. Kept: 0.\n"
    assert [path.name for path in store.store_dir().rglob("*") if path.is_file()] in ([], ["lock"])


def test_a_failed_build_shows_what_failed_and_the_rest_go_on(cold, bubblewrap):
    # On one stream, since buildah passes on stdout and stderr in no fixed order.
    lines = "RUN seq 500; printf 'no such \\033[2Jlibrary\\n'; exit 3"
    write_task(Path("set/broken"), base=IN_TINY, dockerfile=lines)
    write_task(Path("set/absent"), base="FROM absent:1", dockerfile="RUN true")
    write_task(Path("set/good"), base=IN_TINY, files=SHELL_TEST)
    ran = cold("check", "set", "--run", "--json")
    assert "500\n    no such \x1b[2Jlibrary" in ran.problems("broken") and "exit status 3" in ran.problems("broken")
    assert "\n    100\n" not in ran.problems("broken")
    assert "library/absent:1 could not be pulled" in ran.problems("absent") and "unknown" in ran.problems("absent")
    assert ran.tasks["good"]["grades"] == {"solution": 1, "nothing": 0}
    built = cold("build", "set")
    assert built.code == 1 and "no such \\x1b[2Jlibrary" in built.err and "1 of 3" in built.out


async def test_a_build_gets_no_secret_and_its_settings_reach_the_sandbox(with_images, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("https_proxy", "http://me:hunter2@proxy.invalid")
    (tmp_path / "logins").write_text('{"auths": {"registry.invalid": {"auth": "aHVudGVyMjpodW50ZXIy"}}}')
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "logins"))
    lines = f"""AS first
RUN env > /seen; cat /proc/*/environ /proc/*/root/logins.json /proc/*/root{tmp_path}/logins >> /seen; true
FROM alpine:3
COPY --from=first --chown=7:7 /seen /seen
RUN echo 'ann:x:7:7::/home/ann:/bin/sh' >> /etc/passwd; mkdir -p /data/real /home/ann/.local/lib
RUN chown ann /data; ln -s data/real /app
ENV COLOUR=blue
USER ann
WORKDIR /app
ENTRYPOINT ["sh", "-c", "echo $COLOUR > /started; exec \\"$@\\"", "--"]
"""
    files = {"environment/Dockerfile": f"FROM alpine:3 {lines}"}
    async with running(write_task(tmp_path / "task", files=files)) as sandbox:
        seen = await output(sandbox, "cat /seen; env")
        assert "PATH=" in seen and "hunter2" not in seen and "aHVud" not in seen
        assert await output(sandbox, "echo $HOME $PWD ${SSL_CERT_FILE-none}") == "/home/ann /data/real none"
        assert (
            await output(sandbox, "until [ -s /started ]; do sleep 0.05; done; cat /started", timeout_sec=9) == "blue"
        )
        assert (await sandbox.exec("true", cwd="x" * 5000)).return_code == 126
        await sandbox.upload_file(tmp_path / "logins", "/var/run/new")
        assert await output(sandbox, "readlink /var/run; ls /run/new") == "/run\n/run/new"
        await sandbox.end_agent()
        assert await output(sandbox, "echo ${PYTHONNOUSERSITE-unset}") == "unset"


async def test_a_prebuilt_image_gets_the_tasks_files(with_images, tmp_path):
    toml = "[environment]\ndocker_image = 'alpine:3'\nworkdir = '/srv'"
    task = write_task(tmp_path, toml=toml, files={"environment/Dockerfile": None, "environment/given": "1"})
    async with running(task) as sandbox:
        assert await output(sandbox, "ls $PWD/given /bin/busybox") == "/bin/busybox\n/srv/given"


@pytest.mark.slow
async def test_each_sandbox_changes_only_its_own_copy(with_images, tmp_path):
    task = write_task(tmp_path / "task", base=IN_DEBIAN)
    async with running(task) as sandbox, running(task) as other:
        await output(sandbox, "chmod 444 /etc/passwd; echo ruined > /etc/passwd; chown 5:5 /etc; rm /usr/bin/pip*")
        await sandbox.empty_dirs(["/etc/apt"])
        assert await output(sandbox, "ls -A /etc/apt") == ""
        whole = "head -c 4 /etc/passwd; ls /usr/bin/pip /etc/apt/apt.conf.d > /dev/null"
        assert await output(other, whole) == "root"
        assert await output(other, "grep CapPrm /proc/self/status | cut -f2") == f"{2:016}"
        for escape in ("chroot / true", "unshare -U true", "ls /proc/1/root/", "ls /../opt/harness/init.py"):
            assert (await other.exec(escape)).return_code, escape
    async with running(task) as later:
        assert await output(later, whole) == "root"


async def test_a_task_that_ran_on_the_host_still_does_when_its_image_cannot_be_had(with_images, tmp_path, capsys):
    assert await grade_with(write_task(tmp_path, base="FROM absent:2"), "oracle") == 1
    assert capsys.readouterr().err.count("This machine's programs stand in") == 1


def test_a_task_with_a_plain_base_fetches_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_RL_CACHE", str(tmp_path / "cache"))
    assert build_images([write_task(tmp_path / "task")], CLOSED) == {}
    assert not list((tmp_path / "cache").rglob("*"))


@pytest.mark.parametrize("kept_running", [True, False])
async def test_opencode_works_in_an_image_with_no_python_no_bash_and_no_glibc(request, tmp_path, kept_running):
    opencode_binary()
    request.getfixturevalue("with_images")
    task = answer_task(tmp_path / "task", base=IN_TINY, files=SHELL_TEST)
    script = play_commands([f"ls /bin/busybox; command -v python3; {SOLVE}"])
    episode, _ = await play(task, script, harness="opencode", reuse_harness=kept_running)
    assert (episode.failure, episode.grade, tool_results(episode)) == (None, 1, ["/bin/busybox\n"])


@pytest.mark.parametrize("damage", ["rm -rf /bin /lib /etc", "ln -sf false /bin/bash", "rm /bin/rm"])
async def test_an_agent_that_breaks_its_system_gets_a_0(with_images, tmp_path, damage):
    task = answer_task(tmp_path / "task", base=IN_TINY, files=SHELL_TEST)
    (task.path / "task.toml").write_text("")
    episode, _ = await play(task, play_commands([f"{SOLVE}; {damage}", "ls"]))
    assert (episode.failure, episode.grade, episode.ending) == (None, 0, "verifier_failed")


def test_a_harness_that_cannot_run_in_an_image_is_refused_first(tmp_path, monkeypatch):
    monkeypatch.setattr("harness_rl.rollout.play.capacity.harness_programs", dict)
    with pytest.raises(InputError, match="mini-swe-agent runs on this machine's Python"):
        prepare(EpisodeSettings(harness="mini-swe-agent"), [answer_task(tmp_path, dockerfile="RUN true")])


@pytest.mark.slow
def test_with_hosts_and_mounts_of_our_own(image_cache):
    run_apart(Path(__file__).with_name("apart.py"))
