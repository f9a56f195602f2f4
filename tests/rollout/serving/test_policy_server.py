"""Starting, watching and stopping a server."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import httpx
import psutil
import pytest

from harness_rl.common.errors import HarnessRLError, InputError
from harness_rl.common.storage import cache_dir
from harness_rl.rollout.serving import PolicyServer, check_policy_settings, fetch_model, gpu_memory, resolve_engine
from harness_rl.rollout.settings import PolicySettings
from support.models import random_adapter, tiny_llama
from support.serving import chat


def program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def model(tmp_path):
    """Enough of a model for a server that is never really run."""
    folder = tmp_path / "model"
    folder.mkdir()
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (folder / name).write_text("{}")
    return folder


@pytest.fixture
def stand_in(model, tmp_path, monkeypatch):
    """Makes a PolicyServer whose `vllm` is a shell script."""

    def make(script, **options):
        monkeypatch.setenv("HARNESS_RL_VLLM", program(tmp_path / "vllm", script))
        return PolicyServer(PolicySettings(model=str(model), engine="vllm"), tmp_path / "server.log", **options)

    return make


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    query = r"printf '0, GPU-aa, 81920\n1, GPU-bb, 40960\n2, GPU-cc, 20480\n'"
    program(tmp_path / "nvidia-smi", f"[ $1 = -L ] && echo '  MIG 1g.10gb Device 0: (UUID: MIG-dd)' || {query}")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.slow
def test_the_cpu_server_through_its_life(tmp_path):
    policy = PolicySettings(model=str(tiny_llama(tmp_path / "model")), engine="cpu", context_length=30_000)
    server = PolicyServer(policy, tmp_path / "server.log")
    starter = threading.Thread(target=server.start)
    starter.start()
    starter.join()
    with server:
        server.load_adapter("v1", random_adapter(policy.model, tmp_path / "adapter"))
        before = chat(server, model="v1").json()["choices"][0]["token_ids"]
        assert "does not support `n`" in chat(server, n=2).json()["error"]["message"]
        assert chat(server, messages=[{"content": "no role"}]).status_code == 400

        with pytest.raises(httpx.ReadTimeout):
            chat(server, max_tokens=29_000, ignore_eos=True, timeout=0.3)
        eventually(lambda: httpx.get(f"{server.url}/load").json()["server_load"] == 0, seconds=5)

        [child] = psutil.Process(server.pid).children()
        assert {c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
        child.kill()
        eventually(lambda: not server.alive())
        server.restart()
        assert chat(server, model="v1").json()["choices"][0]["token_ids"] == before
        processes = psutil.Process(server.pid).children(recursive=True)
    assert processes and all(map(gone, processes))


def test_a_taken_port_is_refused_naming_its_holder(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with pytest.raises(InputError, match=rf"Port {port} is taken by .* \(process {os.getpid()}\)"):
            PolicyServer(PolicySettings(model=str(model), engine="cpu"), tmp_path / "log", port=port)


def test_a_server_that_dies_is_reported_with_the_cause_from_its_log(stand_in):
    server = stand_in("echo 'ValueError: out of memory'; seq 100; exit 3")
    with pytest.raises(HarnessRLError, match=r"(?s)stopped.*out of memory.*100.*exited with code 3"):
        server.wait()


def test_a_server_that_never_answers_is_stopped_at_the_deadline(stand_in):
    server = stand_in("echo loading; exec sleep 600", start_timeout=1)
    server.start()
    guard = psutil.Process(server.pid)
    with pytest.raises(HarnessRLError, match=r"(?s)not ready after 1 s.*loading"):
        server.wait()
    assert gone(guard)


def test_the_server_survives_ctrl_c_and_dies_with_a_killed_parent(stand_in, model, tmp_path):
    stand_in("trap '' TERM; sleep 600 & sleep 600")
    code = f"""
import signal, sys, time
from harness_rl.rollout.serving import PolicyServer
from harness_rl.rollout.settings import PolicySettings
signal.signal(signal.SIGINT, lambda *_: None)
PolicyServer(PolicySettings(model={str(model)!r}, engine="vllm"), {str(tmp_path / "log")!r}).start()
assert "torch" not in sys.modules
time.sleep(600)
"""
    parent = psutil.Popen([sys.executable, "-c", code], start_new_session=True)
    try:
        eventually(lambda: sum(child.name() == "sleep" for child in parent.children(recursive=True)) == 2, 60)
        family = parent.children(recursive=True)
        os.killpg(parent.pid, signal.SIGINT)
        time.sleep(0.5)
        assert not any(map(gone, family))
    finally:
        parent.kill()
        parent.wait()
    eventually(lambda: all(map(gone, family)))


@pytest.mark.parametrize(
    ("options", "wanted", "unwanted"),
    [
        (
            {"lora_rank": 48, "gpus": [1], "gpu_memory_share": 0.3},
            ["--max-lora-rank=64", "--enable-lora", "--gpu-memory-utilization=0.3", "CUDA_VISIBLE_DEVICES=0"],
            "weight-transfer",
        ),
        (
            {"sync": "merged", "gpus": [0, 1]},
            ['--weight-transfer-config={"backend": "nccl"}', "--data-parallel-size=2", "CUDA_VISIBLE_DEVICES=2,0"],
            "lora",
        ),
        ({"sync": "merged", "gpus": [0, 1], "tensor_parallel": 2}, ["--tensor-parallel-size=2"], "data-parallel"),
        (
            {"sync": "merged", "gpu_memory_share": 0.25, "shares_gpu": True, "cache_gib": 2},
            [f"--kv-cache-memory-bytes={2 * 2**30}", "VLLM_ENFORCE_STRICT_TOOL_CALLING=0"],
            "lora",
        ),
    ],
    ids=["adapters", "GPUs of its own", "one copy on two GPUs", "the trainer's GPU"],
)
def test_vllms_flags(stand_in, gpus, model, monkeypatch, options, wanted, unwanted):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")  # as importing TRL does
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    server = stand_in(r"""printf '%s\n' "$@"; env | grep -E '^(CUDA|VLLM|NCCL|TRITON)_' """, **options)
    with pytest.raises(HarnessRLError):
        server.wait()
    lines = server.log.read_text().splitlines()
    assert {*wanted, "--host=127.0.0.1", "--enable-prefix-caching", "VLLM_NO_USAGE_STATS=1"} <= set(lines)
    assert not [line for line in lines if line.startswith("--") and (unwanted in line or "eager" in line)]
    assert {"VLLM_LOGGING_LEVEL=INFO", f"TRITON_CACHE_DIR={cache_dir() / 'triton'}"} <= set(lines)
    assert ("VLLM_WORKER_MULTIPROC_METHOD=fork" in lines) == ("sync" not in options)
    assert any(line.startswith("NCCL_HOSTID=") for line in lines) == options.get("shares_gpu", False)


@pytest.mark.parametrize(
    ("layers", "cache_gib", "most"),
    [("conv", 0.7, 256), ("linear_attention", 0.7, 11), ("linear_attention", 40, 256), ("conv", None, None)],
)
def test_a_small_cache_gets_no_more_sequences_than_it_has_blocks(stand_in, model, layers, cache_gib, most):
    (model / "config.json").write_text(json.dumps({"layer_types": [layers, "full_attention"]}))
    server = stand_in(r"""printf '%s\n' "$@" """, cache_gib=cache_gib)
    with pytest.raises(HarnessRLError):
        server.wait()
    flags = [line for line in server.log.read_text().splitlines() if line.startswith("--max-num-seqs")]
    assert flags == [f"--max-num-seqs={most}"] * bool(most)


@pytest.mark.parametrize(
    ("visible", "memory"),
    [
        (None, [80, 40, 20]),
        ("2, 0", [20, 80]),
        ("GPU-b", [40]),
        ("MIG-dd", [10]),
        ("", []),
        ("-1", []),
        ("1,7,0", [40]),
    ],
)
def test_visible_gpus_choose_the_engine(gpus, monkeypatch, visible, memory):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_memory() == memory
    assert resolve_engine(PolicySettings(model="m")) == ("vllm" if memory else "cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tool_parser": "hermess"}, 'tool_parser.*did you mean "hermes"'),
        ({"chat_template": "startr"}, r"chat_template.*\(starter, own\+tools\)"),
        ({"engine": "vllm"}, "engine=cpu"),
    ],
)
def test_bad_settings_are_refused(monkeypatch, settings, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("HARNESS_RL_VLLM", raising=False)
    with pytest.raises(InputError, match=message):
        check_policy_settings(PolicySettings(model="m", **settings))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sync": "merged"}, "engine=vllm"),
        ({"url": "127.0.0.1:1"}, "http://"),
        ({"url": "http://127.0.0.1:port"}, "URL"),
        ({"url": "http://127.0.0.1:1", "gpus": [0]}, "Leave out"),
        ({"port": 70_000}, "does not exist"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        PolicyServer(PolicySettings(model="m", engine="cpu"), tmp_path / "log", **options)


def test_a_float32_adapter_on_a_gpu_is_refused_before_vllm_would_crash(gpus, tmp_path, monkeypatch):
    monkeypatch.delenv("HARNESS_RL_VLLM", raising=False)
    with pytest.raises(InputError, match="dtype=bfloat16"):
        PolicyServer(PolicySettings(model="m"), tmp_path / "log")
    for settings, options in (({"dtype": "bfloat16"}, {}), ({}, {"max_adapters": 0}), ({}, {"sync": "merged"})):
        assert PolicyServer(PolicySettings(model="m", **settings), tmp_path / "log", **options).engine == "vllm"


def test_a_model_that_cannot_be_had_is_one_clear_error(model):
    policy = PolicySettings(model=str(model))
    assert fetch_model(policy) == model.resolve()
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"w": "model-2.safetensors"}}')
    with pytest.raises(InputError, match=r"has no model-2\.safetensors"):
        fetch_model(policy)
    (model / "config.json").rename(model / "adapter_config.json")
    with pytest.raises(InputError, match="It is an adapter"):
        fetch_model(policy)

    code = """
from harness_rl.rollout.serving import fetch_model
from harness_rl.rollout.settings import PolicySettings
from harness_rl.common.errors import exit_on_error
with exit_on_error():
    fetch_model(PolicySettings(model="nobody/nothing"))
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(model / "cache")}
    result = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True, text=True)
    assert result.stderr.startswith("error: cannot find the model nobody/nothing")
