"""One step of training, from top to bottom. TRL's loop calls the numbered parts in their order.

Every rank runs this. Rank 0 alone has a `Lead`: the episodes, the policy server and the run's folder.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch.nn.utils import get_total_norm
from transformers import TrainerCallback
from trl import AsyncGRPOTrainer
from trl.trainer.async_grpo_trainer import unpad_tree

from harness_rl.common.errors import HarnessRLError
from harness_rl.trainer import trl_internals
from harness_rl.trainer.config.recipe import Recipe
from harness_rl.trainer.losses import Batch
from harness_rl.trainer.memory import GIB
from harness_rl.trainer.rl.metrics import Tally, add_loss_metrics
from harness_rl.trainer.rl.rate import rate_schedule
from harness_rl.trainer.rl.rows import Row, pack
from harness_rl.trainer.rl.scheduler import Scheduler, Work
from harness_rl.trainer.rl.supervisor import Supervisor, TimeUp
from harness_rl.trainer.rl.validation import Validator
from harness_rl.trainer.run.checkpoints import Checkpoints
from harness_rl.trainer.step import FastStep
from harness_rl.trainer.step.experts import ExpertReplay
from harness_rl.trainer.step.model import language_model
from harness_rl.trainer.sync import CheckedSync, SyncOptions
from harness_rl.trainer.teacher import Teacher


class DivergedError(HarnessRLError):
    """A step gave numbers that are not finite. Nothing of it reached the server or a file."""


@dataclass(frozen=True)
class Lead:
    scheduler: Scheduler
    supervisor: Supervisor
    checkpoints: Checkpoints
    base_model: str
    """The server's name for the model without an adapter."""
    report: Callable[[int, dict[str, float]], None]
    validator: Validator | None = None


class Trainer(FastStep, CheckedSync, AsyncGRPOTrainer):
    unique_names = True

    def __init__(self, recipe: Recipe, lead: Lead | None, teacher: Teacher | None = None, **options: Any) -> None:
        self._teacher = teacher
        self.recipe, self.lead, self._loss = recipe, lead, recipe.loss_function()
        self.sync_options = SyncOptions(
            recipe.rounding, recipe.seed, timeout=recipe.sync_timeout, tolerance=recipe.sync_tolerance
        )
        trl_internals.use_one_gpu(options["args"])
        super().__init__(**options)
        trl_internals.remove_rollout_callbacks(self)
        self.add_callback(_Hooks(self._begin, self._end_step))
        self._sound = False
        """Whether the weights, the optimizer and the scheduler's position agree, and so can be saved."""

    def _begin(self) -> None:
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._first = self._saved = self.model_version = self.state.global_step
        self.lr_scheduler = rate_schedule(self.optimizer, self.recipe, self.state.global_step)
        self._first_sync = self._send(self.lead) if self.lead else {}
        self._saved_at = self._step_began = time.monotonic()
        self._validate(last=False)

    # 1. Take the next whole groups that are fresh enough. Each has its rewards and advantages (groups.py).

    def get_train_dataloader(self) -> Iterator[Work]:
        while True:
            self._tally = Tally()
            yield broadcast_object_list([self._wait_for_groups(self.lead) if self.lead else None])[0]

    def _wait_for_groups(self, lead: Lead) -> Work:
        number = self.state.global_step + 1
        compare = number in (self._first + 2, self.recipe.steps) or number % self.sync_options.check_every == 0
        with self._timed("perf/rollout_wait_s"):
            while True:
                try:
                    lead.supervisor.check(self.resend_weights)  # a stop is raised here, and a dead server restarted
                except TimeUp:
                    self._validate(last=True)
                    raise
                if work := lead.scheduler.take(with_fresh=compare):
                    return work
                time.sleep(0.02)

    # 2. Pack this rank's share into rows, and have the teacher score them if there is one.

    def get_batch_samples(self, epoch_iterator: Iterator[Work], num_batches: int, device: Any) -> tuple[list[Any], int]:
        work = next(epoch_iterator)
        self._teaching = self.recipe.teaching(self.state.global_step + 1)
        if not self.recipe.needs_teacher(self.state.global_step + 1):
            self._teacher = None  # which frees its memory
        share = work.shares[self.accelerator.process_index]
        with self._timed("perf/teacher_s") if self._teacher else nullcontext():
            rows = pack(share, self.recipe.tokens_per_row, work.version, self._teacher)
        return [{"rows": rows}], work.tokens

    # 3. For each row: forward, loss, backward.

    def training_step(self, model: Any, inputs: dict[str, list[Row]], num_items_in_batch: int) -> torch.Tensor:
        rows = self._rows = inputs["rows"]
        model.train()
        with self._timed("perf/fwd_bwd_s"):
            for row in rows:
                with nullcontext() if row is rows[-1] else self.accelerator.no_sync(model):
                    loss = self.compute_loss(model, row, num_items_in_batch=num_items_in_batch)
                    self.accelerator.backward(loss)
                loss = loss.detach()  # or its graph would hold memory during the next row
            norm = get_total_norm([p.grad for p in self._trained if p.grad is not None]).item()
        self._metrics_of_ranks = gather_object([self._tally])
        self._refuse_unless_finite(norm)
        return loss

    def compute_loss(self, model: Any, inputs: Row, return_outputs: bool = False, num_items_in_batch: Any = 1) -> Any:
        row = {name: tensor.to(self.accelerator.device) for name, tensor in inputs.items()}
        batched = {name: tensor[None] for name, tensor in row.items()}
        outputs = model(
            **{name: batched[name] for name in ("input_ids", "position_ids", "shift_labels")},
            **unpad_tree(batched),
            **({"output_router_logits": True} if self.aux_loss_enabled else {}),
            **({"routed_experts": row["routed_experts"]} if "routed_experts" in row and self._replay else {}),
            fused_lm_head=True,
        )
        logprobs, entropy = (values.flatten()[row["token_index"]] for values in (outputs.log_probs, outputs.entropy))
        self._note_row(row, logprobs.detach())
        if not (counted := row["in_loss"]).any():
            return 0 * logprobs.sum()
        fields = ("old_log_probs", "advantages", "episode", "teacher_logprobs")
        batch = Batch(logprobs[counted], *(row[name][counted] for name in fields if name in row))
        if self._teacher:
            batch = batch.taught(self._teaching)
            self._tally.max("teacher/weight", self._teaching)
        # Every token of the step weighs the same, whatever its row or rank.
        loss = self._token_losses(batch).sum() / num_items_in_batch
        self._tally.count("loss", loss.item())
        add_loss_metrics(self._tally, batch, entropy[counted], self.recipe.loss_options)
        loss = loss * self.accelerator.num_processes  # DDP averages the ranks' gradients, and these are to be summed
        if self.aux_loss_enabled:  # a mixture of experts keeps its own term, which balances their load
            loss = loss + self.router_aux_loss_coef * outputs.aux_loss / len(self._rows)
        return loss

    # 4. Refuse a gradient that is not finite. After this, TRL's loop clips it and takes the optimizer's step.

    def _refuse_unless_finite(self, norm: float) -> None:
        if self.lead and not math.isfinite(norm):
            largest = max(row["advantages"].abs().max().item() for row in self._rows)
            raise DivergedError(
                f"the gradient of step {self.state.global_step + 1} is not finite, so the step was not taken. Its "
                f"largest advantage is {largest:.3g}; check the reward and the loss, or lower learning_rate"
            )
        self._update = {"grad_norm": norm, "learning_rate": self.optimizer.param_groups[0]["lr"]}
        self._sound = False

    # 5. Check the new weights, send them, record what was trained on, and save and validate when due.

    def _end_step(self) -> None:
        if not (lead := self.lead):
            return
        number = self.state.global_step
        if not (get_total_norm(self._trained).square().isfinite() and self.gives_finite_logits()):
            raise DivergedError(
                f"step {number} made the policy overflow, so it was neither served nor saved. Resume with a "
                f"learning_rate under {self.recipe.learning_rate:g}"
            )
        metrics = lead.scheduler.trained(number)
        self._sound = True
        try:
            metrics |= self._send(lead)
        finally:
            self._record(lead, metrics)
        overdue = time.monotonic() - self._saved_at >= 60 * (self.recipe.save_minutes or math.inf)
        if overdue or number % self.recipe.save_steps == 0 or number == self.recipe.steps:
            self.save()
        self._validate(last=number == self.recipe.steps)

    def _send(self, lead: Lead) -> dict[str, float]:
        def announce(adapter: str | None, version: int) -> None:
            lead.scheduler.publish(adapter or lead.base_model, version)

        before = self.model_version
        try:
            return self.send_weights(announce)
        except Exception:
            if not lead.supervisor.revive_server(self.resend_weights):
                raise
            return self.send_weights(announce) if self.model_version == before else {}

    def _record(self, lead: Lead, metrics: dict[str, float]) -> None:
        total, now = Tally(), time.monotonic()
        for tally in self._metrics_of_ranks:
            total.add(tally)
        metrics = self._first_sync | total.read() | self._update | metrics
        metrics["perf/fwd_bwd_forwarded_tokens_per_s"] = (
            metrics["batch/forwarded_tokens_per_step"] / metrics["perf/fwd_bwd_s"]
        )
        if self.state.global_step > self._first + 1:  # the first also waits for the harnesses to start
            metrics["perf/step_s"] = now - self._step_began
        if self.accelerator.device.type == "cuda":
            metrics["perf/peak_memory_gib"] = torch.cuda.max_memory_allocated() / GIB
        self._first_sync, self._step_began = {}, now
        lead.supervisor.progressed()
        self.log(metrics)  # for the dashboards of `report_to`
        lead.report(self.state.global_step, metrics)

    def save(self) -> None:
        """The last step, unless it is saved already or was left half done."""
        if self.lead and self._sound and self.state.global_step > self._saved:
            written = trl_internals.write_checkpoint(self)
            self.lead.scheduler.position().write(written)
            self.lead.checkpoints.publish(written, self.state.global_step)
            self._saved, self._saved_at = self.state.global_step, time.monotonic()

    def _validate(self, last: bool) -> None:
        """No step is taken meanwhile, so that every episode has the weights of one checkpoint."""
        number, lead = self.state.global_step, self.lead
        if lead and lead.validator and lead.validator.due(number, last):
            self.save()
            check = partial(lead.supervisor.check, self.resend_weights, timed=False)
            self.log(lead.validator.validate(number, last, check))
            self._step_began = time.monotonic()

    def _token_losses(self, batch: Batch) -> torch.Tensor:
        try:
            losses = self._loss(batch)
        except Exception as error:
            raise HarnessRLError(f"the loss {self.recipe.loss} failed: {error!r}") from error
        if not (isinstance(losses, torch.Tensor) and losses.shape == batch.logprobs.shape and losses.requires_grad):
            raise HarnessRLError(
                f"the loss {self.recipe.loss} must give a tensor with one number for each token, computed from "
                f"batch.logprobs; for {len(batch.logprobs)} tokens it gave {losses!r:.200}"
            )
        return losses

    @cached_property
    def _replay(self) -> ExpertReplay:
        return ExpertReplay(language_model(self.model))

    def _note_row(self, row: Row, logprobs: torch.Tensor) -> None:
        self._tally.count("batch/microbatches_per_step")
        self._tally.count("batch/forwarded_tokens_per_step", len(row["input_ids"]))
        self._tally.max("batch/row_tokens_max", len(row["input_ids"]))
        self._tally.mean("perf/recomputed_share", self.packed_pass.recomputed)
        if "routed_experts" in row:
            changed, replayed = self._replay.read()
            if not replayed:
                raise HarnessRLError("this model's routers cannot be given vLLM's experts; set replay_experts=false")
            self._tally.mean("experts/replay_changed_share", changed / replayed, replayed)
        # On a token from the present weights, any difference is an error of capture, sync or arithmetic.
        if len(gap := (logprobs - row["old_log_probs"])[row["fresh"]].abs()):
            self._tally.mean("logprob_diff/mean", gap.mean().item(), len(gap))
            self._tally.max("logprob_diff/max", gap.max().item())

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._tally.max(name, time.monotonic() - began)

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """A checkpoint needs none."""

    def store_flos(self) -> None:
        """Rank 0 saves alone, and this sum over all ranks, which nobody reads, would have it wait for the others."""


class _Hooks(TrainerCallback):
    def __init__(self, begin: Callable[[], None], end_step: Callable[[], None]) -> None:
        self._begin, self._end_step = begin, end_step

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._end_step()
