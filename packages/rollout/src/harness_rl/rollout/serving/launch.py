"""The command line and environment of each engine."""

import json
import os
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from harness_rl.common.cores import usable_cores
from harness_rl.common.errors import InputError
from harness_rl.common.formats import read_object
from harness_rl.common.storage import cache_dir
from harness_rl.rollout.serving.engines import VLLM_VARIABLE, gpu_memory, vllm_command
from harness_rl.rollout.serving.families import expert_count, text_config
from harness_rl.rollout.settings import PolicySettings

Launch = tuple[list[str], dict[str, str]]

_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# With LoRA, vLLM's default sizes take half a minute to capture. A batch is padded up to the next size.
_CUDA_GRAPHS = {
    "decode_cudagraph_capture_request_sizes": (1, 8, 16, 32, 64, 128, 256),
    "prefill_cudagraph_capture_token_sizes": (64, 128, 256, 512),
}
_MOST_SEQUENCES = 256
_RECURRENT_STATE_GIB = 1 / 16  # More than one block of any Qwen3.5. A convolution's block is about 1 MiB.
_QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1"}


class ServerSpec(BaseModel):
    policy: PolicySettings
    folder: Path
    template: Path | None = None
    port: int
    sync: Literal["adapter", "merged"] = "adapter"
    lora_rank: int = 32
    max_adapters: int = 6
    gpus: list[int] | None = None
    gpu_memory_share: float | None = None
    tensor_parallel: int = 1
    shares_gpu: bool = False
    cache_gib: float | None = None
    report_experts: bool = False


def cpu_launch(spec: ServerSpec) -> Launch:
    # The harnesses and the trainer need the other cores, and threads that wait for a busy core only spin.
    threads = os.environ.get("HARNESS_RL_SERVER_THREADS") or str(min(max(usable_cores() // 4, 1), 8))
    environment = {
        **_QUIET,
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "TOKENIZERS_PARALLELISM": "false",
        "CUDA_VISIBLE_DEVICES": "",
    }
    return [sys.executable, "-m", "harness_rl.rollout.serving.cpu", spec.model_dump_json()], environment


def vllm_launch(spec: ServerSpec) -> Launch:
    policy = spec.policy
    environment = {**_QUIET, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_SERVER_DEV_MODE": "1"}
    # Otherwise a grammar shapes the calls of some models and harnesses, and the trainer scores them without it.
    environment["VLLM_ENFORCE_STRICT_TOOL_CALLING"] = "0"
    # vLLM compiles kernels with the `ninja` beside this Python, which is not on PATH unless the venv is active.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    # Left alone, vLLM keeps Triton's kernels in one place when it compiles a model and looks in another when it loads
    # one, and shares none between settings. Those for adapters take half a minute to compile.
    environment["TRITON_CACHE_DIR"] = os.environ.get("TRITON_CACHE_DIR") or str(cache_dir() / "triton")
    # Importing TRL sets this to ERROR for the whole process, which would leave the server's log without its progress.
    environment["VLLM_LOGGING_LEVEL"] = "DEBUG" if os.environ.get("VLLM_LOGGING_LEVEL") == "DEBUG" else "INFO"
    if environment["VLLM_LOGGING_LEVEL"] != "DEBUG" and not os.environ.get("VLLM_LOGGING_CONFIG_PATH"):
        # Its parsers log a traceback for each malformed call, and Python warns of each `grep '\d'`. Episodes show both.
        environment["VLLM_LOGGING_CONFIG_PATH"] = str(Path(__file__).with_name("vllm_logging.json"))
        environment["PYTHONWARNINGS"] = f"ignore::SyntaxWarning,{os.environ.get('PYTHONWARNINGS', '')}"
    options: dict[str, object] = {
        "host": "127.0.0.1",
        "port": spec.port,
        "served-model-name": policy.model,
        "dtype": policy.dtype,
        "max-model-len": policy.context_length,
        "logprobs-mode": "processed_logprobs",
        "generation-config": "vllm",
        "tool-call-parser": policy.tool_parser,
        "reasoning-parser": policy.reasoning_parser,
        "chat-template": spec.template,
        "chat-template-content-format": "string",
        "default-chat-template-kwargs": json.dumps({"enable_thinking": policy.thinking}),
        "gpu-memory-utilization": spec.gpu_memory_share,
        "kv-cache-memory-bytes": spec.cache_gib and int(spec.cache_gib * 2**30),
        "max-num-seqs": _most_sequences(spec),
        "compilation-config": json.dumps(_CUDA_GRAPHS),
    }
    switches = ["return-tokens-as-token-ids", "enable-auto-tool-choice", "enable-prefix-caching"]
    switches += ["enable-prompt-tokens-details", "disable-uvicorn-access-log"]
    if "text_config" in read_object(spec.folder / "config.json"):
        switches.append("language-model-only")
    if spec.report_experts and expert_count(text_config(spec.folder)):
        switches.append("enable-return-routed-experts")
    if spec.sync == "merged":
        options["weight-transfer-config"] = json.dumps({"backend": "nccl"})
        if spec.shares_gpu:  # NCCL refuses two ranks on one GPU of one host, so the server passes for another host.
            environment["NCCL_HOSTID"] = f"harness-rl-server-{spec.port}"
    elif spec.max_adapters:
        rank = next((rank for rank in _VLLM_RANKS if rank >= spec.lora_rank), None)
        if rank is None:
            raise InputError(f"lora.rank: vLLM serves adapters up to rank 512, not {spec.lora_rank}. Use merged sync.")
        options |= {"max-lora-rank": rank, "max-loras": spec.max_adapters}
        switches.append("enable-lora")
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if spec.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = _device_names(spec.gpus)
    gpus = len(spec.gpus) if spec.gpus else spec.tensor_parallel
    # Forking is the default of vLLM's library, which spawns where that is unsafe. It saves importing everything twice.
    if gpus == 1 and spec.sync == "adapter":
        environment["VLLM_WORKER_MULTIPROC_METHOD"] = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    # A loaded adapter would reach only one data-parallel replica.
    shared = spec.tensor_parallel if spec.sync == "merged" else gpus
    sizes = {"tensor-parallel-size": shared, "data-parallel-size": gpus // shared}
    options |= {name: size for name, size in sizes.items() if size > 1}
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return [*vllm_command(), "serve", str(spec.folder), *flags, *(f"--{name}" for name in switches)], environment


def _most_sequences(spec: ServerSpec) -> int | None:
    """vLLM does not start if a model with recurrent layers has fewer blocks in its cache than it may have sequences."""
    if not spec.cache_gib:
        return None
    if set(text_config(spec.folder).get("layer_types") or ()) <= {"full_attention", "sliding_attention", "conv"}:
        return _MOST_SEQUENCES
    return max(1, min(_MOST_SEQUENCES, int(spec.cache_gib / _RECURRENT_STATE_GIB)))


def _device_names(gpus: list[int]) -> str:
    """`gpus` count among the devices that this process sees, which a scheduler may have narrowed."""
    count = len(gpu_memory())
    if not os.environ.get(VLLM_VARIABLE) and not all(0 <= index < count for index in gpus):
        raise InputError(f"gpus: {gpus} were asked for, and {count} are visible. Count from 0.")
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return ",".join((index < len(names) and names[index].strip()) or str(index) for index in gpus)
