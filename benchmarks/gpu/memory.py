"""Hold the memory plan against a GPU's measured peaks, with real vLLM and the trainer under one cap.

    python benchmarks/gpu/memory.py [--models qwen3-1.7b lfm2.5-2.6b] [--cap 24]

The model is random, and the context is the longest that the plan allows, up to the recipe's. The trainer takes two
steps on full rows twice: computing again all that it can, which is the plan's figure, and then as it likes within what
vLLM leaves of the cap, while that samples from full contexts. The driver says what each process holds.
It exits with 1 if a peak is more than 15% from the plan, or both together are over the cap. `--cpu` only rehearses.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import shape  # isort: skip  (it puts the tests' stand-ins on the path)
import httpx
import numpy as np
import psutil
import pynvml
import torch
from trl import AsyncGRPOTrainer

from harness_rl.common.errors import InputError
from harness_rl.common.telemetry import switch_off_telemetry
from harness_rl.rollout.serving import PolicyServer
from harness_rl.trainer.config.memory_plan import memory_plan
from harness_rl.trainer.config.plan import make_plan
from harness_rl.trainer.policy import load_policy
from harness_rl.trainer.step import FastStep
from harness_rl.trainer.step.tuned import backbone
from support.families import FAMILIES, family_tokenizer, tiny_family

TOLERANCE = 0.15
CONTEXT_GIB = 0.9
"""What CUDA holds for a process, which torch's cap does not count."""
SPAWN = multiprocessing.get_context("spawn")  # A process that has ended holds nothing on the GPU.


class Trainer(shape.rows.NoServer, FastStep, AsyncGRPOTrainer):
    pass


def save_model(name, folder):
    kind, settings = shape.SHAPES[name]
    shape.random_model(kind, **settings, max_position_embeddings=40_960).save_pretrained(folder)
    family_tokenizer(FAMILIES["lfm2.5" if kind == "lfm2" else "qwen3"]).save_pretrained(folder)


def train(recipe, room=None):
    """Within `room` GiB, or else with the least that it can."""

    def episodes(version):
        ids = np.random.default_rng(version).integers(20, 300, recipe.context_length).tolist()
        return [shape.rows.sample(ids, np.arange(len(ids)) % 3 == 2, advantage=1.0, group=version)]

    if room is None:
        backbone.activation_budget = lambda _: 0
    elif torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(min(1, (room - CONTEXT_GIB) / card_gib()))
    settings = {"token_budget": recipe.tokens_per_row, "gradient_accumulation_steps": 1}
    model = load_policy(recipe, Path(recipe.model))
    with tempfile.TemporaryDirectory() as folder:
        shape.rows.build_trainer(Trainer, model, shape.models.tiny_tokenizer(), folder, episodes, **settings).train()
    if torch.cuda.is_available():
        print(f"  the trainer's tensors peaked at {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB", flush=True)


def sample(server, recipe, seed):
    prompt = np.random.default_rng(seed).integers(20, 300, recipe.context_length - 64).tolist()
    body = {"model": server.model, "prompt": prompt, "max_tokens": 60}
    httpx.post(f"{server.url}/v1/completions", json=body, timeout=300, trust_env=False).raise_for_status()


def card():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def card_gib():
    return pynvml.nvmlDeviceGetMemoryInfo(card()).total / 2**30


def held(pid):
    """The GiB of a process and its descendants."""
    try:
        family = [root := psutil.Process(pid), *root.children(recursive=True)]
        if not torch.cuda.is_available():
            return sum(process.memory_info().rss for process in family) / 2**30
    except psutil.NoSuchProcess:
        return 0
    using = {each.pid: each.usedGpuMemory or 0 for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card())}
    return sum(using.get(process.pid, 0) for process in family) / 2**30


def peaks_while(busy, *pids):
    readings = [[held(pid) for pid in pids]]
    while busy():
        time.sleep(0.1)
        readings.append([held(pid) for pid in pids])
    return np.max(readings, axis=0)


def apart(function, *arguments, beside=()):
    """Its peak in a process of its own, and those of the processes `beside` it."""
    (process := SPAWN.Process(target=function, args=arguments)).start()
    peaks = peaks_while(process.is_alive, process.pid, *beside)
    if process.exitcode:
        sys.exit(f"{function.__name__} ended with exit code {process.exitcode}")
    return peaks


def longest_that_fits(plan):
    for context in range(plan.recipe.context_length, 0, -1024):
        memory = memory_plan(replace(plan, recipe=plan.recipe.model_copy(update={"context_length": context})))
        try:
            memory.require_fit()
        except InputError:
            continue
        return memory
    sys.exit("No context fits under the cap.")


def measure(name, folder, arguments):
    tiny_family(folder, "qwen3") if arguments.cpu else apart(save_model, name, folder)
    small = ["context_length=256", "max_output_tokens=64", "dtype=float32"] * arguments.cpu
    plan = make_plan("lfm" if name.startswith("lfm") else "own-model", [f"model={folder}", *small], None)
    memory = longest_that_fits(replace(plan, gpus=[arguments.cap], sync="adapter", server_gpus=None))
    recipe = memory.plan.recipe
    print(f"{name} at a context of {recipe.context_length:,}", *memory.lines(), sep="\n  ", flush=True)
    server = PolicyServer(
        recipe.policy.model_copy(update={"engine": "cpu" if arguments.cpu else "vllm"}),
        log=folder / "server.log",
        lora_rank=recipe.lora.rank,
        max_adapters=recipe.max_staleness + 2,
        gpu_memory_share=None if arguments.cpu else memory.share * arguments.cap / card_gib(),
        cache_gib=memory.server(0)["cache"],
        shares_gpu=True,
    )
    try:
        server.start()
        least, starting = apart(train, recipe, beside=[server.pid])
        print(f"  the trainer alone peaked at {least:.1f} GiB", flush=True)
        server.wait()
        with ThreadPoolExecutor(8) as pool:
            replies = [pool.submit(sample, server, recipe, seed) for seed in range(8)]
            (serving,) = peaks_while(lambda: not all(reply.done() for reply in replies), server.pid)
            print(f"  vLLM alone peaked at {max(starting, serving):.1f} GiB", flush=True)
            replies += [pool.submit(sample, server, recipe, seed) for seed in range(8, 24)]
            training, serving = apart(train, recipe, arguments.cap - serving, beside=[server.pid])
            for reply in replies:
                reply.result()
    finally:
        server.stop()
    met = (both := training + serving) <= arguments.cap
    for who, parts, peak in (("vLLM", memory.server(0), serving), ("the trainer's least", memory.trainer(), least)):
        met &= abs(error := peak / sum(parts.values()) - 1) <= TOLERANCE
        print(f"  {who} is {peak:.1f} GiB, {error:+.0%} from the plan")
    print(f"  together {both:.1f} of {arguments.cap:g} GiB: {'ok' if met else 'FAILED'}", flush=True)
    return met


if __name__ == "__main__":
    switch_off_telemetry()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=shape.SHAPES, default=["qwen3-1.7b", "lfm2.5-2.6b"])
    parser.add_argument("--cap", type=float, default=24, help="GiB for both processes")
    parser.add_argument("--cpu", action="store_true", help="rehearse with a tiny model; the figures mean nothing")
    arguments = parser.parse_args()
    results = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(name, Path(folder), arguments))
    sys.exit(not all(results))
