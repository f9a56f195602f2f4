"""Reinforcement learning from the run's last checkpoint to its last step: the parts, and how they are joined."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from safetensors import SafetensorError
from transformers import PrinterCallback
from trl import AsyncGRPOConfig

from harness_rl.common.errors import HarnessRLError
from harness_rl.rollout import Episode, EpisodeRunner, default_processes
from harness_rl.rollout.records import RunPaths, read_metrics
from harness_rl.rollout.records.metrics import append_metrics, rewind_metrics
from harness_rl.rollout.serving import PolicyServer
from harness_rl.rollout.serving.chat import load_tokenizer
from harness_rl.sandbox_prep import Task
from harness_rl.trainer.config.recipe import Recipe
from harness_rl.trainer.display import Progress, say
from harness_rl.trainer.doctor.live import LiveDoctor
from harness_rl.trainer.policy import load_policy, training_device
from harness_rl.trainer.rl.player import Player, episodes_in_flight
from harness_rl.trainer.rl.ranks import Assignment, followers, joining
from harness_rl.trainer.rl.scheduler import Scheduler
from harness_rl.trainer.rl.step import DivergedError, Lead, Trainer
from harness_rl.trainer.rl.supervisor import Supervisor, TimeUp
from harness_rl.trainer.rl.task_sampler import TaskSampler
from harness_rl.trainer.rl.validation import Validator
from harness_rl.trainer.run import trackers
from harness_rl.trainer.run.checkpoints import free_room, room_kept
from harness_rl.trainer.run.episode_store import EpisodeStore
from harness_rl.trainer.run.folder import Run
from harness_rl.trainer.run.position import Position
from harness_rl.trainer.teacher import load_teacher

_MEMORY_ADVICE = "lower row_tokens or context_length, or server.memory_share if the server is on the same GPU"


def train_policy(run: Run, server: PolicyServer) -> None:
    recipe, assignment = run.recipe, Assignment.of(run, server.url)
    position = Position.read(assignment.checkpoint)
    rewind_metrics(run.folder, run.step)
    trackers.point_trackers_at(recipe.report_to, run.folder)
    store = EpisodeStore(RunPaths(run.folder).episodes, recipe.keep_episodes_gb * 1e9, position)
    samples = trackers.Samples(recipe.report_to)

    def keep(episode: Episode) -> None:
        store.add(episode)
        samples.add(episode)

    scheduler = Scheduler(recipe, TaskSampler(recipe, _training_sets(run), position.pass_counts), position, keep)
    supervisor = Supervisor(recipe, run.logs, server, scheduler)
    player = Player(recipe, _runner(run, server), scheduler, supervisor)
    progress = Progress("Step", recipe.steps, run.step, supervisor.status_line, recipe.minutes)
    doctor = LiveDoctor(run.folder, say)

    def report(step: int, metrics: dict[str, float]) -> None:
        try:
            append_metrics(run.folder, step, metrics)
        except OSError:  # a full disk: the step will be saved in the room that was kept, and its line belongs with it
            free_room(run.scratch)
            rewind_metrics(run.folder, step - 1)
            append_metrics(run.folder, step, metrics)
            raise
        samples.send(step)
        progress.advance(keep=True)
        doctor.look(last=step == recipe.steps)

    validator = Validator(run, player, supervisor.progressed) if recipe.validates else None
    lead = Lead(scheduler, supervisor, run.checkpoints, server.model, report, validator)
    with supervisor, store, followers(assignment, supervisor.abort), player, progress:
        trainer = build_trainer(assignment, 0, lead)
        doctor.look()
        try:
            _train_and_save(trainer, assignment)
        except DivergedError as error:
            run.record.diverged = str(error)
            raise
        except TimeUp:
            if not run.step:
                raise HarnessRLError(
                    f"no step was taken in {recipe.minutes:g} minutes: {supervisor.status_line()}; allow more, or "
                    f"ask `trainer doctor {run.folder}` why"
                ) from None
            say(f"The {recipe.minutes:g} minutes are over.")
    _say_agreement(run)


def follow(assignment: Assignment, rank: int) -> None:
    build_trainer(assignment, rank, None).train(resume_from_checkpoint=assignment.resume_from)


def build_trainer(assignment: Assignment, rank: int, lead: Lead | None) -> Trainer:
    recipe = assignment.recipe
    if training_device().type == "cpu":  # threads that wait for each other crawl when harnesses hold the cores
        torch.set_num_threads(max(1, torch.get_num_threads() // (2 * recipe.trainer_gpus)))
    with joining(assignment, rank):
        trainer = Trainer(
            recipe,
            lead,
            load_teacher(recipe, assignment.model, assignment.folder),
            model=load_policy(recipe, assignment.model, assignment.checkpoint),
            processing_class=load_tokenizer(assignment.policy),
            args=AsyncGRPOConfig(
                output_dir=str(assignment.scratch / "trl"),
                run_name=assignment.folder.resolve().name,
                vllm_server_base_url=assignment.server_url,
                report_to=list(recipe.report_to) if lead else [],
                **trl_arguments(recipe),
            ),
            # TRL wants these for its own rollout process, which is never started.
            train_dataset=Dataset.from_list([{"prompt": ""}]),
            reward_funcs=len,
        )
    trainer.remove_callback(PrinterCallback)
    return trainer


def trl_arguments(recipe: Recipe) -> dict[str, Any]:
    on_cpu = training_device().type == "cpu"
    return {
        "seed": recipe.seed,
        "use_cpu": on_cpu,
        "dtype": recipe.dtype,
        "bf16": recipe.dtype == "bfloat16",
        "temperature": recipe.temperature,
        "max_steps": recipe.steps,
        "max_staleness": recipe.max_staleness,
        "learning_rate": recipe.learning_rate,
        "weight_decay": recipe.weight_decay,
        "max_grad_norm": recipe.max_grad_norm or 0,
        "adam_beta1": recipe.adam_betas[0],
        "adam_beta2": recipe.adam_betas[1],
        "gradient_accumulation_steps": 1,  # to TRL's loop, a step is one batch, however many rows it has
        "logging_strategy": "no",
        "save_strategy": "no",
        "ddp_find_unused_parameters": False,
        "project": trackers.PROJECT,
        "disable_tqdm": True,
    }


def _runner(run: Run, server: PolicyServer) -> EpisodeRunner:
    """Never in this process, where the episodes would keep the interpreter from the trainer."""
    recipe = run.recipe
    return EpisodeRunner(
        recipe.episode,
        server.url,
        server.model,
        label=run.folder.resolve().name,
        more_harnesses=recipe.more_harnesses,
        processes=default_processes(recipe.episode, episodes_in_flight(recipe)),
    )


def _training_sets(run: Run) -> dict[str | None, tuple[float, Sequence[Task]]]:
    if not (mix := run.recipe.tasks.mix):
        return {None: (1, run.tasks["train"].tasks)}
    return {name: (weight, run.tasks[f"train/{name}"].tasks) for name, (_, weight) in mix.items()}


def _train_and_save(trainer: Trainer, assignment: Assignment) -> None:
    """Whatever ends training, the last whole step is saved."""
    try:
        with room_kept(assignment.scratch, trainer.model.num_parameters(only_trainable=True)):
            trainer.train(resume_from_checkpoint=assignment.resume_from)
    except BaseException as error:
        try:
            trainer.save()
        except (OSError, RuntimeError, SafetensorError) as also:
            say(f"warning: step {trainer.state.global_step} could not be saved: {also}")
        # safetensors and torch each report a failed write in a way of their own.
        if isinstance(error, SafetensorError) or (isinstance(error, RuntimeError) and "inline_container" in str(error)):
            raise HarnessRLError(f"cannot write to {assignment.folder}; is its disk full? {error}") from None
        if isinstance(error, torch.OutOfMemoryError):
            raise HarnessRLError(f"the trainer ran out of GPU memory; {_MEMORY_ADVICE}. {error}") from None
        raise


def _say_agreement(run: Run) -> None:
    fresh = [row for row in read_metrics(run.folder) if "logprob_diff/max" in row]
    if fresh:
        mean, largest = (max(row[f"logprob_diff/{kind}"] for row in fresh) for kind in ("mean", "max"))
        say(
            f"On fresh samples, trainer and sampler log-probabilities differ by {mean:.1e} (largest {largest:.1e}), "
            f"in {len(fresh)} of the steps up to step {fresh[-1]['step']}."
        )
