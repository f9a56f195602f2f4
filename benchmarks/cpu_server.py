"""CPU-seconds per reply of the CPU policy server, beside transformers' `generate` on the same prompts.

    uv run python benchmarks/cpu_server.py [--adapter runs/NAME/checkpoints/checkpoint-0]

Both sides use one thread and float32. With an adapter the replies are the policy's own tool calls, which is the
training workload. Without one they are the base model's prose, of a fixed length.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness_rl.common.telemetry import switch_off_telemetry
from harness_rl.rollout.serving import PolicyServer, fetch_model, render_prompt, resolve_chat_template
from harness_rl.rollout.settings import PolicySettings
from harness_rl.sandbox_prep import load_tasks

POLICY = PolicySettings(model="HuggingFaceTB/SmolLM2-135M-Instruct", engine="cpu", chat_template="starter")
TOOLS = [{"type": "function", "function": {"name": "bash"}}]
KEYS = "prompt_token_ids", "token_ids"
Prompts = list[list[int]]


def workloads(prompts: Prompts) -> dict[str, list[Prompts]]:
    """Batches of requests that arrive together. No two workloads share a task."""
    return {
        "one at a time": [[prompt] for prompt in prompts[:8]],
        "4 tasks at once": [prompts[8:12], prompts[12:16]],
        "groups of 8": [[prompt] * 8 for prompt in prompts[16:18]],
    }


def measure(adapter: Path | None) -> None:
    folder, template = fetch_model(POLICY), resolve_chat_template(POLICY)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    prompts = [
        render_prompt(tokenizer, template, [{"role": "user", "content": task.instruction}], TOOLS)
        for task in load_tasks("starter:train").tasks[::29][:34]
    ]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    model = PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model
    longest = 96 if adapter else 40

    with tempfile.TemporaryDirectory() as logs, PolicyServer(POLICY, Path(logs, "log"), lora_rank=512) as server:
        if adapter:
            server.load_adapter("policy", adapter)
        [process] = psutil.Process(server.pid).children()
        fields = {"model": "policy" if adapter else server.model, "max_tokens": longest, "ignore_eos": not adapter}

        def ask(prompt: list[int]) -> dict:
            body = {**fields, "prompt": prompt, "logprobs": 0, "return_token_ids": True}
            return client.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]

        with httpx.Client(base_url=server.url, timeout=600) as client, ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, prompts[18:]))  # A server in use has seen replies before, to other tasks.
            print(f"{'CPU-seconds per reply':<22}{'prompt':>8}{'reply':>7}{'generate':>10}{'server':>8}{'ratio':>7}")
            errors = []
            for name, batches in workloads(prompts).items():
                start = sum(process.cpu_times()[:2])
                replies = [reply for batch in batches for reply in pool.map(ask, batch)]
                ours = (sum(process.cpu_times()[:2]) - start) / len(replies)
                start = time.process_time()
                for batch in batches:
                    inputs = tokenizer.pad({"input_ids": batch}, return_tensors="pt")
                    lengths = {"max_new_tokens": longest, "min_new_tokens": 0 if adapter else longest}
                    model.generate(**inputs, do_sample=True, top_k=0, **lengths)
                theirs = (time.process_time() - start) / len(replies)
                prompt, reply = (sum(len(r[key]) for r in replies) / len(replies) for key in KEYS)
                print(f"{name:<22}{prompt:>8.0f}{reply:>7.0f}{theirs:>10.2f}{ours:>8.2f}{theirs / ours:>7.1f}")
                errors += [logprob_error(model, reply) for reply in replies[:4]]
        error = torch.cat(errors)
        print(f"log-probabilities against a plain forward pass: mean {error.mean():.1e}, largest {error.max():.1e}")
        print(f"server memory: {process.memory_info().rss / 2**30:.1f} GiB")


def logprob_error(model: torch.nn.Module, reply: dict) -> torch.Tensor:
    prompt, sampled = (reply[key] for key in KEYS)
    logprobs = model(torch.tensor([prompt + sampled])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return (logprobs[range(len(sampled)), sampled] - torch.tensor(reply["logprobs"]["token_logprobs"])).abs()


if __name__ == "__main__":
    switch_off_telemetry()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--adapter", type=Path)
    os.environ["HARNESS_RL_SERVER_THREADS"] = "1"
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    measure(parser.parse_args().adapter)
