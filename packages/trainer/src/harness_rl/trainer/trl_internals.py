"""Every private name of TRL, and of the transformers trainer under it, that any of our packages touches.

tests/trainer/test_trl_internals.py fails when upstream renames one, or when one is used anywhere else.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import torch
from trl.trainer import async_grpo_trainer, utils

if TYPE_CHECKING:
    from trl import AsyncGRPOTrainer as Base
else:
    Base = object


class SyncHooks(Base):
    """TRL has no public hook for its weight sync."""

    sync_timeout: float
    unique_names = False
    """Whether its adapters get names that no other run has had, in place of TRL's, so that runs can share a server."""
    adapter_name: str | None = None
    """On rank 0, if the server is sent adapters: what TRL's rollout loop asks for, before `-v` and the version."""

    @abstractmethod
    def send_weights(self, announce: Callable[[str | None, int], None]) -> dict[str, float]: ...

    def _init_lora_sync(self, model: Any) -> bool:
        """TRL's constructor calls the server here, and would wait for half an hour."""
        self.vllm_client.timeout = self.sync_timeout
        if takes_adapters := super()._init_lora_sync(model):
            self._lora_name += f"-{uuid4().hex[:12]}" if self.unique_names else ""
            self.adapter_name = self._lora_name
        return takes_adapters

    def _sync_weight(self) -> None:
        """TRL calls this before the first step, and after each."""
        if self.accelerator.is_main_process:
            metrics = self.send_weights(lambda _, version: self.rollout_worker.update_model_version(version))
            for name, value in metrics.items():
                record(self, name, value)
        self.accelerator.wait_for_everyone()


def record(trainer: Any, name: str, value: float | tuple[float, float]) -> None:
    """Log with TRL's step. A pair is a numerator and a denominator, summed over the step's rows."""
    trainer._metrics["train"][name].append(value)


def write_checkpoint(trainer: Any) -> Path:
    """The public way is a flag that is read only at the end of a step, and a stop comes between steps."""
    trainer._save_checkpoint(trainer.model, None)
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")


def use_one_gpu(args: Any) -> None:
    """The other GPUs are the server's, and transformers would spread the model over them."""
    args._n_gpu = min(args.n_gpu, 1)


def score_only_trained_tokens() -> None:
    """TRL's output head skips unlabelled positions only where Triton runs. This name decides nothing else there."""
    utils._use_triton = lambda device: True


def remove_rollout_callbacks(trainer: Any) -> None:
    """They start TRL's rollout process, send it weights and read its queue, and our scheduler does without it."""
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__module__ == async_grpo_trainer.__name__:
            trainer.remove_callback(callback)


@contextmanager
def accepting_any_device(unwrap: Callable[[torch.nn.Module], torch.nn.Module]) -> Iterator[None]:
    """Let the trainer's constructor take a PEFT model with recurrent layers, and a machine without Triton.

    TRL looks for those layers' functions in the module of the outermost class, which for a PEFT model is PEFT's. It
    also asks CUDA for the name of a CPU.
    """
    stock_patch, stock_peak = async_grpo_trainer.patch_tree_ops, async_grpo_trainer.get_peak_flops_per_device

    def patch(model: torch.nn.Module, layer_type: str) -> bool:
        ours = layer_type == "conv" or not torch.cuda.is_available()
        return ours or stock_patch(unwrap(model), layer_type)

    def peak(accelerator: Any, dtype: str) -> float | None:
        return stock_peak(accelerator, dtype) if accelerator.device.type == "cuda" else None

    async_grpo_trainer.patch_tree_ops, async_grpo_trainer.get_peak_flops_per_device = patch, peak
    try:
        yield
    finally:
        async_grpo_trainer.patch_tree_ops, async_grpo_trainer.get_peak_flops_per_device = stock_patch, stock_peak
