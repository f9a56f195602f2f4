"""The stock arm of `throughput.py`, which starts it: a recipe's job, put together from the libraries' own parts.

TRL's `HarnessAsyncGRPOTrainer` runs its own loop, loss, packing and adapter sync. Its sessions call `run_rollout` on
OpenEnv's Harbor server, in another process, which plays Harbor's OpenCode agent through OpenEnv's capture proxy.

Changed so that it runs offline on one card:
- The sandbox is our local one, which is shown OpenCode's binary, so nothing is installed for each episode.
- The capture proxy listens on a socket that the sandbox is given, with no tunnel. The server has no web page.
- Attention is torch's flash attention, in place of the kernel that TRL would download.
- vLLM shares the card, so it is sent adapters. It has our flags and our memory plan, and so our quicker start.
- OpenEnv's wheel has the client but no session factory, so the one here is ours. Like the one in OpenEnv's repository,
  it opens a client for each episode and names the adapter of the moment.
- On a CPU, which only `--small` uses, torch does the work of TRL's Triton kernels.

Set, through the libraries' own options, so that both arms do the same work:
- The recipe's tasks in our order, and its reward, LoRA, lengths, group size, staleness, step size and number in flight.
- OpenCode has the recipe's profile, makes no title, and cuts a tool's output at the recipe's cap.
- The agent has twice the recipe's time, since Harbor's clock also counts OpenCode's start and waits for the model.
- `score_centering` is off, since a capture has none of the top log-probabilities that it needs. Nothing is saved.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx

from harness_rl.common.telemetry import switch_off_telemetry
from harness_rl.rollout import prepare
from harness_rl.rollout.serving.process import free_port
from harness_rl.sandbox_prep import load_tasks
from harness_rl.trainer.config.plan import make_plan
from harness_rl.trainer.policy_server import policy_server


def wait_for(url, process):
    while process.poll() is None:
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/health").raise_for_status()
        time.sleep(0.2)
    sys.exit(f"OpenEnv's server ended with exit code {process.returncode}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--checkpointing", action="store_true")
    arguments = parser.parse_args()

    plan = make_plan(arguments.recipe, arguments.set, arguments.out)
    recipe, vllm, port = plan.recipe, policy_server(plan), free_port()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(round(60 * (recipe.minutes or 0)))
    with ExitStack() as stack:
        vllm.start()
        stack.callback(vllm.stop)
        tasks = load_tasks(recipe.tasks.train).tasks
        tasks = random.Random(recipe.seed).sample(tasks, len(tasks))
        prepare(recipe.episode, tasks)
        datasets = sorted({str(task.path.parent) for task in tasks})
        script = Path(__file__).with_name("stock_server.py")
        # Its probe of each adapter compares two gaps, which bfloat16 can blur. These are known to be processed.
        environment = os.environ | {"OPENENV_ALLOW_RAW_LOGPROBS": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}
        command = [sys.executable, script, recipe.episode.model_dump_json(), str(port), *datasets]
        openenv = subprocess.Popen(command, env=environment)
        stack.callback(openenv.kill)

        import stock_trainer  # while the servers start

        urls = SimpleNamespace(vllm=vllm.url, openenv=f"http://127.0.0.1:{port}")
        stock_trainer.use_local_kernels()
        wait_for(urls.openenv, openenv)
        vllm.wait()
        print("The servers are ready.", flush=True)
        stock_trainer.build_trainer(plan, tasks, datasets, urls, arguments.checkpointing).train()


if __name__ == "__main__":
    switch_off_telemetry()
    with suppress(KeyboardInterrupt):
        main()
