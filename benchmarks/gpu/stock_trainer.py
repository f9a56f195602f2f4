"""TRL's harness trainer and its sessions, for `stock.py`. The subclasses only count episodes."""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from openenv.core.harness import ResourceSession, ResourceSessionFactory, VerifyResult
from openenv.harbor.client import HarborEnv
from openenv.harbor.contract import to_training_trace
from openenv.harbor.tasks import resolve_task_dirs
from transformers import PrinterCallback, TrainerCallback
from trl import AsyncGRPOConfig
from trl.experimental.async_grpo.openenv_harness import HarnessAsyncGRPOTrainer
from trl.trainer import async_grpo_trainer as trl

from harness_rl.rollout.records.metrics import append_metrics

SHARE = "episode_share"
"""What part of its episode a sample is. An episode has one more for each prompt that does not extend the last."""


class Session(ResourceSession):
    def __init__(self, url, request):
        # The client's pings would give up on a server whose cores are full.
        self._client = HarborEnv(url, connect_timeout_s=120, websocket_ping_timeout_s=None, max_message_size_mb=4096)
        self._request, self._result = request, None

    def wait_for_completion(self, timeout_s=None):
        self._result = self._client.run_rollout(**self._request)
        if not self._result.ok:
            print(f"{self._result.task_name}: {self._result.error}", file=sys.stderr, flush=True)
        return int(not self._result.ok)

    def fetch_training_trace(self):
        return to_training_trace(self._result)

    def verify(self, transcript, final_state=None):
        return VerifyResult(env_reward=self._result.reward, done=True)

    def close(self):
        self._client.close()

    def initial_messages(self):
        return []

    def list_tools(self):
        return []

    def call_tool(self, name, arguments):
        raise TypeError("OpenCode calls its own tools")


class Sessions(ResourceSessionFactory):
    """A prompt is the path of a task. TRL sets `model` to each new adapter's name."""

    def __init__(self, url, places, request, sampling):
        self._url, self._places, self._request = url, places, request | {"sampling": sampling}
        self.model = ""

    def create(self, task, seed=None, episode_id=None):
        return Session(self._url, self._request | self._places[task[0]["content"]] | {"model": self.model})


class CountingLoop(HarnessAsyncGRPOTrainer.loop_cls):
    ended = failed = 0

    async def generate_one(self, prompt, tools, group_id=0):
        rollout = await super().generate_one(prompt, tools, group_id)
        self._push_metrics({"episode_count": 1, "failures/any_count": int(rollout.reward is None)})
        self.ended += 1
        self.failed += rollout.reward is None
        if self.failed == self.ended == self.config.num_generations:  # TRL would go on for minutes
            raise RuntimeError("every episode of the first group failed")
        if self.ended % self.config.num_generations == 0:
            print(f"episodes {self.ended}  failed {self.failed}  in flight {self._concurrency}", flush=True)
        return rollout

    async def _score_group(self, group):
        samples = await super()._score_group(group)
        shares = (1 / len(sequences) for sequences in group.completions_sequences for _ in sequences)
        for sample, share in zip(samples, shares, strict=False):  # a group that is dropped has no samples
            sample.metrics[SHARE] = share
        return samples


class CountingCollator(trl.DataCollatorForRollout):
    """The count travels with the row, since TRL collates each row before it has trained on the one before."""

    def torch_call(self, examples):
        share = sum(sample["metrics"][SHARE] for row in examples[0] for sample in row.samples)
        return super().torch_call(examples) | {SHARE: torch.tensor([share])}


class CountingTrainer(HarnessAsyncGRPOTrainer):
    loop_cls = CountingLoop

    def training_step(self, model, inputs, num_items_in_batch):
        self._metrics["train"]["trained_episode_count"].append(inputs.pop(SHARE).item())
        return super().training_step(model, inputs, num_items_in_batch)


class WriteMetrics(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        append_metrics(Path(args.output_dir), state.global_step, logs)


def use_local_kernels():
    from step import torch_flash
    from trl.kernels import tree_gated_delta_rule

    from harness_rl.trainer import trl_internals
    from harness_rl.trainer.step.packing import Packing
    from harness_rl.trainer.step.tree_ops import tree_convolution

    def convolution(_, hidden, weight, bias=None, activation=None, **tree):
        return tree_convolution(hidden, weight, bias, activation, Packing.from_trl(tree))

    trl._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=torch_flash)
    if not torch.cuda.is_available():
        tree_gated_delta_rule.tree_causal_conv1d = convolution
        trl.get_peak_flops_per_device = lambda *_: None
        trl_internals.score_only_trained_tokens()


def build_trainer(plan, tasks, datasets, urls, checkpointing):
    # Not at the top, where TRL's rollout process would import them too.
    from peft import load_peft_weights, set_peft_model_state_dict

    from harness_rl.rollout.serving import fetch_model
    from harness_rl.rollout.serving.chat import load_tokenizer
    from harness_rl.trainer.policy import load_base, lora_config

    recipe = plan.recipe
    model = load_base(fetch_model(plan.policy), recipe, None)
    places = {
        str(path): {"split": dataset, "task_index": index}
        for dataset in datasets
        for index, path in enumerate(resolve_task_dirs(dataset))
    }
    request = {
        "harness": "opencode",
        "sandbox": "docker",  # only a name, which the server replaces
        "llm_url": urls.vllm,
        "reward_key": recipe.reward_key or "correctness,reward",
        "agent_step_limit": recipe.max_model_calls,
        "agent_timeout_sec": 2 * (recipe.time_limit or 0),
    }
    config = AsyncGRPOConfig(
        output_dir=str(plan.folder),
        vllm_server_base_url=urls.vllm,
        use_cpu=not torch.cuda.is_available(),
        dtype=recipe.dtype,
        bf16=recipe.dtype == "bfloat16",
        seed=recipe.seed,
        max_steps=recipe.steps,
        learning_rate=recipe.learning_rate,
        temperature=recipe.temperature,
        num_generations=recipe.group_size,
        max_concurrent_rollouts=recipe.in_flight,
        max_staleness=recipe.max_staleness,
        token_budget=recipe.tokens_per_row,
        gradient_accumulation_steps=recipe.rows_per_step,
        activation_checkpointing=checkpointing,
        score_centering=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trl.DataCollatorForRollout = CountingCollator
    trainer = CountingTrainer(
        model,
        partial(Sessions, urls.openenv, places, request),
        Dataset.from_list([{"prompt": [{"role": "user", "content": str(task.path)}]} for task in tasks]),
        config,
        load_tokenizer(plan.policy),
        rollout_reward_fn=recipe.reward_function(),
        callbacks=[WriteMetrics()],
        peft_config=lora_config(recipe.lora, model),
    )
    trainer.remove_callback(PrinterCallback)
    if recipe.start_from:
        loaded = set_peft_model_state_dict(trainer.model, load_peft_weights(recipe.start_from))
        if loaded.unexpected_keys or any("lora_" in key for key in loaded.missing_keys):
            sys.exit(f"{recipe.start_from} does not have the recipe's LoRA targets")
    return trainer
