"""TRL's harness trainer with our step, sync, loop and checkpoints. Its private names are reached only from here."""

import json
import queue
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from trl.experimental.async_grpo.openenv_harness import HarnessAsyncGRPOTrainer

from harness_rl.sandbox_prep.errors import HarnessRLError
from harness_rl.trainer.display import say
from harness_rl.trainer.libraries import children_complaining_to
from harness_rl.trainer.run import Run
from harness_rl.trainer.step import FastStep
from harness_rl.trainer.supervisor import Supervisor
from harness_rl.trainer.sync import CheckedSync, SyncOptions
from harness_rl.trainer.training_loop import PASS_COUNTS_FILE, LoopContext, TrainingLoop


class _Rank(FastStep, CheckedSync, HarnessAsyncGRPOTrainer):
    def store_flos(self) -> None:
        """Rank 0 saves alone, and this sum over all ranks, which nobody reads, would have it wait for the others."""


class Follower(_Rank):
    """A rank above 0."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Rank 0 has the same weights and optimizer state."""


class Trainer(_Rank):
    loop_cls = TrainingLoop
    rollout_queue: Any

    def __init__(self, run: Run, supervisor: Supervisor, context: LoopContext, *, args: Any, **options: Any) -> None:
        self._run, self._supervisor, self._position = run, supervisor, context.position
        self.sync_options = SyncOptions(rounding=run.recipe.rounding, seed=run.recipe.seed)
        self._at_rest = False
        if args.n_gpu > 1:  # the other GPUs are the server's, and transformers would spread the model over them
            args._n_gpu = 1
        super().__init__(args=args, **options)
        # TRL's harness trainer takes no arguments for its loop. It gives up after one pass over the tasks without
        # contrast, which a small set reaches by chance.
        self.rollout_worker._loop_kwargs |= {
            "context": context,
            "max_dropped_groups": max(len(self.train_dataset), 64),
        }
        self.rollout_worker.start = children_complaining_to(run.logs / "rollout.log")(self.rollout_worker.start)
        self.rollout_queue = _WatchedQueue(self.rollout_queue, self._while_waiting, self._note_if_stale)

    def train_and_save(self, resume: Path | None) -> None:
        """Whatever ends training between two steps, the last step is saved."""
        try:
            self.train(resume_from_checkpoint=str(resume) if resume else None)
        except BaseException as error:
            if self._at_rest and self.state.global_step > self._run.step:
                try:
                    self._save_checkpoint(self.model, None)
                except (OSError, RuntimeError, SafetensorError) as also:
                    say(f"warning: step {self.state.global_step} could not be saved: {also}")
            if _failed_write(error):
                raise HarnessRLError(f"cannot write to {self._run.folder}; is its disk full? {error}") from None
            if isinstance(error, RuntimeError) and str(error).startswith(("Rollout worker", "AsyncRolloutWorker")):
                reason = str(error.__cause__ or error).partition("\nTraceback")[0].split("Error: ", 1)[-1]
                raise HarnessRLError(f"{reason} (see {self._run.logs / 'rollout.log'})") from None
            raise

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._at_rest = False
        return super().training_step(*args, **kwargs)

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """A checkpoint needs none."""

    def _sync_weight(self) -> None:
        self._at_rest = True
        try:
            super()._sync_weight()
        except Exception:
            if not self._supervisor.revive_server(self.resend_weights):
                raise
            super()._sync_weight()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        step = self.state.global_step
        written, counts = Path(self.args.output_dir, f"checkpoint-{step}"), self._run.scratch / PASS_COUNTS_FILE
        pass_counts = json.loads(counts.read_bytes()) if counts.exists() else self._position.pass_counts
        self._position.after(self._trained_groups | self._dropped_groups, pass_counts).write(written)
        self._run.checkpoints.publish(written, step)

    def _while_waiting(self) -> None:
        self._supervisor.check(self.resend_weights)

    def _note_if_stale(self, sample: Any) -> None:
        """TRL drops a stale group without counting it as consumed, which would freeze the saved position."""
        if not isinstance(sample, int) and self.model_version - sample.model_version > self.args.max_staleness:
            self._dropped_groups.add(sample.group_id)


def _failed_write(error: BaseException) -> bool:
    """safetensors and torch each report one in a way of their own."""
    return isinstance(error, SafetensorError) or (isinstance(error, RuntimeError) and "inline_container" in str(error))


class _WatchedQueue:
    """The trainer waits for samples between steps, which makes this the safe place to look after the run."""

    def __init__(self, samples: Any, while_waiting: Callable[[], None], on_sample: Callable[[Any], None]) -> None:
        self._samples, self._while_waiting, self._on_sample = samples, while_waiting, on_sample

    def qsize(self) -> int:
        try:
            return int(self._samples.qsize())
        except NotImplementedError:  # macOS; it is only logged
            return 0

    def get(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while True:
            self._while_waiting()
            try:
                sample = self._samples.get(timeout=0.25)
            except queue.Empty:
                if time.monotonic() > deadline:
                    raise
            else:
                self._on_sample(sample)
                return sample
