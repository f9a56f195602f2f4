"""The mixin that puts our packed pass under TRL's loss."""

from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils.rnn import pad_sequence

from harness_rl.trainer import trl_internals
from harness_rl.trainer.memory import avoid_fragments
from harness_rl.trainer.step.model import choose_packed_pass, install_packed_pass, language_model

if TYPE_CHECKING:
    from trl import AsyncGRPOTrainer as Base
else:
    Base = object

_VERSIONS = "sample_versions"


class FastStep(Base):
    """List it before `AsyncGRPOTrainer` or a subclass. The loss stays TRL's own.

    It decides for each row how much to recompute, so `activation_checkpointing` in the arguments has no effect.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        avoid_fragments()
        with trl_internals.accepting_any_device(language_model):
            super().__init__(*args, **kwargs)
        trl_internals.score_only_trained_tokens()
        self.args.activation_checkpointing = False
        for parameter in self.model.parameters():
            if parameter.requires_grad:  # A step is far smaller than the gap between two bfloat16 numbers.
                parameter.data = parameter.data.float()
        model = language_model(self.model)
        self.packed_pass = choose_packed_pass(model, self.compute_dtype)
        install_packed_pass(model, self.packed_pass)

    def get_train_dataloader(self) -> Any:
        """Add to each batch the policy version of each sample, which TRL drops once it has checked the staleness."""
        if not self.accelerator.is_main_process:
            return super().get_train_dataloader()
        self.rollout_queue: Any = _LabellingQueue(self.rollout_queue)
        loader = super().get_train_dataloader()
        collate = loader.base_dataloader.collate_fn

        def collate_with_versions(examples: list[Any]) -> dict[str, torch.Tensor]:
            rows = [torch.tensor([s["metrics"].pop(_VERSIONS) for s in row.samples]) for row in examples[0]]
            return {**collate(examples), _VERSIONS: pad_sequence(rows, batch_first=True, padding_value=-1)}

        loader.base_dataloader.collate_fn = collate_with_versions
        return loader

    def compute_loss(
        self, model: Any, inputs: dict[str, torch.Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        log_probs = []

        def observed(**arguments: Any) -> Any:
            outputs = model(**arguments)
            log_probs.append(outputs.log_probs.detach().flatten())
            return outputs

        loss = super().compute_loss(observed, inputs, return_outputs, num_items_in_batch)
        trl_internals.record(self, "perf/recomputed_share", self.packed_pass.recomputed)
        if _VERSIONS in inputs and self.state.global_step % self.args.weight_sync_steps == 0:
            self._log_fresh_difference(log_probs[0], inputs)
        return loss

    def _log_fresh_difference(self, log_probs: torch.Tensor, inputs: dict[str, torch.Tensor]) -> None:
        """On a sample from the current weights, any difference is an error of capture, sync or arithmetic."""
        versions = inputs[_VERSIONS][0][inputs["segment_id"][0]]
        fresh = (inputs["token_index"][0] >= 0) & (versions == self.model_version)
        difference = (log_probs[inputs["token_index"][0]] - inputs["old_log_probs"][0])[fresh].abs()
        if len(difference):
            trl_internals.record(self, "logprob_diff/mean", (difference.sum().item(), len(difference)))
            trl_internals.record(self, "logprob_diff/max", difference.max().item())


class _LabellingQueue:
    """A sample's metrics are the one field of ours that reaches the collator."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self.qsize = queue.qsize

    def get(self, timeout: float) -> Any:
        sample = self._queue.get(timeout=timeout)
        if not isinstance(sample, int):  # An integer names a dropped group.
            sample.metrics = {**sample.metrics, _VERSIONS: sample.model_version}
        return sample
