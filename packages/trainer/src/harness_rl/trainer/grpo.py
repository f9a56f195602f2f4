"""Reinforcement learning from the run's last checkpoint to its last step."""

import random
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import AsyncGRPOConfig

from harness_rl.rollout import default_concurrency
from harness_rl.rollout.serving import PolicyServer
from harness_rl.rollout.trl import SessionFactory
from harness_rl.sandbox_prep.errors import HarnessRLError
from harness_rl.trainer.display import Progress, say
from harness_rl.trainer.doctor import trackers
from harness_rl.trainer.doctor.live import LiveDoctor
from harness_rl.trainer.grpo_trainer import Follower, Trainer
from harness_rl.trainer.metrics import append_metrics, read_metrics, rewind_metrics
from harness_rl.trainer.policy import load_policy, load_tokenizer, training_device
from harness_rl.trainer.position import Position
from harness_rl.trainer.ranks import Assignment, followers, joining
from harness_rl.trainer.run import Run
from harness_rl.trainer.supervisor import Supervisor, TimeUp
from harness_rl.trainer.training_loop import LoopContext


def reinforce(run: Run, server: PolicyServer) -> None:
    recipe, checkpoint = run.recipe, run.checkpoints.path(run.step)
    assignment = Assignment(
        recipe=recipe,
        policy=run.record.policy,
        folder=run.folder,
        scratch=run.scratch,
        model=run.model,
        checkpoint=checkpoint,
        resuming=run.step > 0,
        server_url=server.url,
    )
    tasks = random.Random(recipe.seed).sample(run.tasks["train"].tasks, len(run.tasks["train"].tasks))
    reward, label = recipe.reward_function(), run.folder.resolve().name
    factory = SessionFactory(recipe.episode, tasks, server.url, server.model, reward, label, recipe.more_harnesses)
    families = {task.name: f"{task.metadata.get('kind')} {task.metadata.get('difficulty')}" for task in tasks}
    rewind_metrics(run.folder, run.step)
    trackers.point_trackers_at(recipe.report_to, run.folder)
    supervisor = Supervisor(run, server)
    with (
        supervisor,
        followers(assignment, supervisor.abort),
        Progress("Step", recipe.steps, run.step, supervisor.status_line, recipe.minutes) as progress,
    ):
        with joining(assignment, 0):
            trainer = Trainer(
                run,
                supervisor,
                LoopContext(recipe, run.folder, run.scratch, Position.read(checkpoint), families),
                harness_session_factory=factory,
                train_dataset=Dataset.from_list(factory.rows()),
                callbacks=[_Reporter(run, supervisor, progress)],
                **_common(assignment, leading=True),
            )
        trainer.remove_callback(PrinterCallback)
        try:
            trainer.train_and_save(checkpoint if run.step else None)
        except TimeUp:
            if not run.step:
                raise HarnessRLError(
                    f"no step was taken in {recipe.minutes:g} minutes: {supervisor.status_line()}; allow more, or ask "
                    f"`trainer doctor {run.folder}` why"
                ) from None
            say(f"The {recipe.minutes:g} minutes are over.")
    _say_agreement(run)


def follow(assignment: Assignment, rank: int) -> None:
    with joining(assignment, rank):
        trainer = Follower(
            harness_session_factory=None,
            train_dataset=Dataset.from_list([{"prompt": ""}]),
            **_common(assignment, leading=False),
        )
    trainer.train(resume_from_checkpoint=str(assignment.checkpoint) if assignment.resuming else None)


def _common(assignment: Assignment, leading: bool) -> dict[str, Any]:
    recipe = assignment.recipe
    if training_device().type == "cpu":  # threads that wait for each other crawl when harnesses hold the cores
        torch.set_num_threads(max(1, torch.get_num_threads() // (2 * recipe.trainer_gpus)))
    return {
        "model": load_policy(recipe, assignment.model, assignment.checkpoint),
        "processing_class": load_tokenizer(assignment.policy),
        "args": _arguments(assignment, leading),
    }


def _arguments(assignment: Assignment, leading: bool) -> AsyncGRPOConfig:
    recipe, on_cpu = assignment.recipe, training_device().type == "cpu"
    return AsyncGRPOConfig(
        output_dir=str(assignment.scratch / "trl"),
        run_name=assignment.folder.resolve().name,
        seed=recipe.seed,
        use_cpu=on_cpu,
        dtype=recipe.dtype,
        bf16=recipe.dtype == "bfloat16",
        max_steps=recipe.steps,
        learning_rate=recipe.learning_rate,
        warmup_steps=recipe.warmup_steps,
        lr_scheduler_type="linear" if recipe.schedule == "linear" else "constant_with_warmup",
        num_generations=recipe.group_size,
        temperature=recipe.temperature,
        token_budget=recipe.row_tokens or recipe.context_length,
        gradient_accumulation_steps=recipe.rows_per_step,
        max_staleness=recipe.max_staleness,
        max_concurrent_rollouts=(recipe.in_flight or min(map(default_concurrency, recipe.episodes))) if leading else 1,
        # It needs the sampler's top log-probabilities, which captures lack; left on, it only switches off clipping.
        score_centering=False,
        vllm_server_base_url=assignment.server_url,
        save_steps=recipe.save_steps,
        report_to=list(recipe.report_to) if leading else [],
        ddp_find_unused_parameters=False,
        project=trackers.PROJECT,
        disable_tqdm=True,
        dataloader_pin_memory=not on_cpu,
    )


class _Reporter(TrainerCallback):
    def __init__(self, run: Run, supervisor: Supervisor, progress: Progress) -> None:
        self._run, self._supervisor, self._progress = run, supervisor, progress
        self._doctor = LiveDoctor(run.folder, say)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.save_steps = args.save_steps  # a resume restores the old value
        self._doctor.look()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        self._supervisor.progressed()
        append_metrics(self._run.folder, state.global_step, logs)
        self._progress.advance(keep=True)
        self._doctor.look(last=state.global_step >= args.max_steps)


def _say_agreement(run: Run) -> None:
    fresh = [row for row in read_metrics(run.folder) if "logprob_diff/max" in row]
    if fresh:
        mean, largest = (max(row[f"logprob_diff/{kind}"] for row in fresh) for kind in ("mean", "max"))
        say(f"On fresh samples, trainer and sampler log-probabilities differ by {mean:.1e} (largest {largest:.1e}).")
