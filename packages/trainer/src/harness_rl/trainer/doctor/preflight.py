"""Before a run: everything that training would check, and then a few episodes of the untrained policy."""

import asyncio
import math
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path

import psutil

from harness_rl.rollout import Episode, EpisodeRunner, default_concurrency
from harness_rl.rollout.records import write_episode
from harness_rl.rollout.serving import PolicyServer
from harness_rl.sandbox_prep import Task
from harness_rl.sandbox_prep.errors import HarnessRLError
from harness_rl.trainer import job
from harness_rl.trainer.doctor import play_checks
from harness_rl.trainer.doctor.evaluation_checks import HeldOut, check_evaluation
from harness_rl.trainer.doctor.finding import Finding, Report, ranked
from harness_rl.trainer.doctor.play import from_episodes
from harness_rl.trainer.doctor.recipe_checks import check_recipe
from harness_rl.trainer.doctor.records import Played
from harness_rl.trainer.doctor.trackers import require_trackers
from harness_rl.trainer.libraries import tune_libraries
from harness_rl.trainer.plan import Plan
from harness_rl.trainer.recipe import Recipe
from harness_rl.trainer.task_sets import load_task_sets

_FEWEST_FOR_CONTRAST = 16


def examine_before_run(plan: Plan, count: int | None, gain: float) -> Report:
    recipe, findings = plan.recipe, [*check_recipe(plan.recipe), *check_machine(plan.recipe)]
    folder = Path(tempfile.mkdtemp(prefix="harness-rl-doctor-"))
    plan = replace(plan, folder=folder)
    try:
        require_trackers(recipe.report_to)
        server = job.policy_server(plan)
        tune_libraries(server.engine)
        sets = load_task_sets(plan)
        findings += check_evaluation(recipe, HeldOut(len(sets["test"].tasks) if "test" in sets else 0), gain)
        job.check_can_play(plan, sets["train"])
        count = count or (4 if recipe.warm_start.examples else 16 if server.engine == "cpu" else 64)
        pool = random.Random(recipe.seed).sample(sets["train"].tasks, len(sets["train"].tasks))
        print(f"Starting the policy server, to play {count} episodes.", file=sys.stderr)
        with server:
            server.check_tool_call()
            episodes = asyncio.run(_play(recipe, server, [pool[index % len(pool)] for index in range(count)]))
    except HarnessRLError as error:
        if not any(folder.iterdir()):  # otherwise it holds the server's log, which the error may name
            folder.rmdir()
        refusal = Finding("cannot_start", "critical", str(error), "Mend this, then run the doctor again.", 2.0)
        return Report(f"recipe {recipe.name} and this machine", ranked([refusal, *findings]), ["Episodes."])
    for episode in episodes:
        write_episode(folder / "episodes" / f"{episode.id}.json", episode)
    findings += judge_episodes(recipe, episodes)
    unchecked = ["The update, the sampler, the advantages and the pace: run the doctor on the run."]
    if recipe.warm_start.examples:
        unchecked.append("The pass rate and how episodes end: RL starts from a warm start that is not trained yet.")
    passes = sum((episode.grade or 0) >= 1 for episode in episodes)
    examined = f"recipe {recipe.name}, this machine and {count} episodes, of which {passes} passed (kept in {folder})"
    return Report(examined, ranked(findings), unchecked)


def check_machine(recipe: Recipe) -> Iterator[Finding]:
    free = shutil.disk_usage(Path.cwd()).free / 1e9
    if free < recipe.keep_episodes_gb + 1:
        evidence = f"{free:.1f} GB of disk are free here, and episodes alone may take {recipe.keep_episodes_gb:g} GB."
        yield Finding("disk", "warning", evidence, "Lower keep_episodes_gb, or give --out a larger disk.", 0.3)
    fitting = default_concurrency(recipe.episode)
    if recipe.in_flight and recipe.in_flight > 2 * fitting:
        evidence = (
            f"in_flight is {recipe.in_flight}, and this machine's cores and "
            f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory suit about {fitting} {recipe.harness} episodes."
        )
        yield Finding("overloaded", "warning", evidence, f"Set in_flight={fitting}, or use a larger machine.", 0.3)


def judge_episodes(recipe: Recipe, episodes: Sequence[Episode]) -> Iterator[Finding]:
    played = [Played.model_validate(episode, from_attributes=True) for episode in episodes]
    play = from_episodes(played, recipe.group_size, "a trial of the untrained policy")
    yield from play_checks.check_failures(play, any_at_all=True)
    if problem := _reward_problem(recipe, episodes):
        yield Finding("cannot_start", "critical", problem, "Mend the reward function.", 2.0)
    if recipe.warm_start.examples:
        return
    yield from play_checks.check_baseline(recipe, play.passed, play.where)
    yield from play_checks.check_endings(recipe, play)
    grades = {episode.grade for episode in episodes} - {None}
    if len(grades) == 1 and play.passed.total >= _FEWEST_FOR_CONTRAST:
        evidence = (
            f"All {play.passed.total:.0f} graded episodes got {grades.pop():g}, so few groups will have contrast."
        )
        yield Finding("no_contrast", "warning", evidence, play_checks.contrast_fix(recipe, play.passed.value), 0.7)


def _reward_problem(recipe: Recipe, episodes: Sequence[Episode]) -> str | None:
    score = recipe.reward_function()
    for episode in episodes:
        try:
            reward = None if episode.grade is None else score(episode)
        except Exception as error:
            return f"reward ({recipe.reward}) failed on task {episode.task}: {error!r}"
        if reward is not None and not (isinstance(reward, Real) and math.isfinite(reward)):
            return f"reward ({recipe.reward}) gave {reward!r}; it must give a finite number or None."
    return None


async def _play(recipe: Recipe, server: PolicyServer, tasks: Sequence[Task]) -> list[Episode]:
    slots = asyncio.Semaphore(min(recipe.in_flight or len(tasks), default_concurrency(recipe.episode)))

    async def play(task: Task) -> Episode:
        async with slots:
            return await runner.run(task)

    async with EpisodeRunner(recipe.episode, server.url, server.model) as runner:
        return await asyncio.gather(*map(play, tasks))
