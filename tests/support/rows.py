"""Made-up samples, packed as TRL packs them, and trainers that need no policy server."""

import queue
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from trl import AsyncGRPOConfig
from trl.trainer import async_grpo_trainer as stock


def sample(ids, trained, *, advantage=1.0, version=1, group=0, log_probs=None):
    count = len(ids)
    return stock.RolloutSample(
        prompt=[],
        completion=[],
        input_ids=np.asarray(ids, dtype=np.int64),
        completion_mask=np.asarray(trained, dtype=np.int64),
        old_log_probs=np.zeros(count, np.float32) if log_probs is None else np.asarray(log_probs, np.float32),
        sampling_mask=np.zeros(0, np.int64),
        sampling_mask_counts=np.zeros(count, np.int64),
        sampler_ids=np.zeros((count, 0), np.int64),
        sampler_log_probs=np.zeros((count, 0), np.float32),
        advantage=advantage,
        model_version=version,
        group_id=group,
        metrics={},
    )


def forest(seed=0, vocabulary=250, scale=1):
    """Two trees, with branches one token apart, a repeated sample, and a sample that ends inside another."""
    random = np.random.default_rng(seed)

    def text(count):
        return random.integers(6, vocabulary, count).tolist()

    prompt, turn = text(9 * scale), text(6 * scale)
    sequences = [
        prompt + turn + text(7 * scale),
        prompt + turn + text(4 * scale),
        prompt + turn[:1] + text(5 * scale),
        prompt + text(3),
        prompt + turn[:4],
        text(11 * scale),
    ]
    sequences.append(sequences[1])
    return [
        sample(ids, [0] * (len(ids) - 4) + [1, 0, 1, 1], advantage=float(random.normal()), group=len(ids) % 2)
        for ids in sequences
    ]


def plausible_forest(version):
    """With about the log-probabilities of a tiny random model, so that the loss does not mask every token."""
    samples = forest(version)
    for item in samples:
        item.model_version = version
        item.old_log_probs[:] = -6
    return samples


def collate(samples, device="cpu"):
    row = stock.TreeRow()
    for item in samples:
        row.add({name: getattr(item, name) for name in item.__slots__})
    return {name: value.to(device) for name, value in stock.DataCollatorForRollout(0)([[row]]).items()}


def separate_log_probs(model, item):
    """The log-probability of each token after the first, from an ordinary pass over one sample."""
    ids = torch.as_tensor(item.input_ids, device=model.device)
    return model(input_ids=ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


class ScriptedWorker:
    """In place of TRL's rollout process: `make(version)` gives more samples whenever the queue is empty."""

    def __init__(self, make):
        self.make = make
        self.waiting = []
        self.model_version = 0
        self.rollout_buffer = self
        self.metrics_queue = queue.Queue()
        self.token_allowance = SimpleNamespace(value=0)
        self._loop_kwargs = {}

    def get(self, timeout):
        self.waiting = self.waiting or list(self.make(self.model_version))
        return self.waiting.pop(0)

    def qsize(self):
        return len(self.waiting)

    def update_model_version(self, version):
        self.model_version = version

    def start(self): ...
    def stop(self): ...
    def check_health(self, seconds): ...


class NoServer:
    """List it first to train with no policy server."""

    def _init_lora_sync(self, model):
        return False

    def _sync_weight(self):
        self.model_version += 1
        if self.accelerator.is_main_process:
            self.rollout_worker.update_model_version(self.model_version)


def build_trainer(cls, model, tokenizer, folder, make=None, **settings):
    defaults = {
        "bf16": model.device.type == "cuda",
        "use_cpu": model.device.type == "cpu",
        "score_centering": False,
        "token_budget": 64,
        "max_steps": 2,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    # accelerate keeps the first trainer's device and precision for the rest of the process.
    AcceleratorState._reset_state(reset_partial_state=True)
    with (
        mock.patch.object(stock, "AsyncRolloutWorker", return_value=ScriptedWorker(make)),
        mock.patch.object(stock, "WeightTransferClient", return_value=None),
        mock.patch.object(stock.AsyncGRPOTrainer, "_send_telemetry"),
    ):
        return cls(
            model=model,
            reward_funcs=len,
            args=AsyncGRPOConfig(str(folder), **defaults | settings),
            train_dataset=Dataset.from_dict({"prompt": ["unused"]}),
            processing_class=tokenizer,
        )
