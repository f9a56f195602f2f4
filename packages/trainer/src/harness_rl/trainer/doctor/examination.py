"""Examine a recipe, or a run's records."""

from pathlib import Path

from harness_rl.common.errors import HarnessRLError
from harness_rl.rollout.records import RunRecord, list_checkpoints, read_metrics
from harness_rl.rollout.serving import resolve_engine
from harness_rl.sandbox_prep import load_tasks
from harness_rl.trainer.config.loader import load_recipe
from harness_rl.trainer.config.recipe import Recipe
from harness_rl.trainer.doctor import play_checks
from harness_rl.trainer.doctor.evaluation_checks import HeldOut, check_collapse, check_evaluation, read_held_out
from harness_rl.trainer.doctor.finding import Finding, Report, ranked
from harness_rl.trainer.doctor.play import Play, from_episodes, from_steps, whole_groups
from harness_rl.trainer.doctor.recipe_checks import check_recipe
from harness_rl.trainer.doctor.records import (
    WINDOW,
    Played,
    RecentEpisodes,
    Step,
    first_steps,
    last_steps,
    series,
)
from harness_rl.trainer.doctor.step_checks import FEWEST_STEPS, FRESH_GAP, KEPT_SHARE, check_refused_step, check_steps

GAIN = 0.1
"""The gain in pass rate that an evaluation should be able to show, unless the user names another."""

BUILT_IN_TEST_TASKS = {"starter:test": 250, "analyst:test": 250, "smoldata:test": 250}
"""Counting these would mean making or downloading them."""


def examine_recipe(recipe: Recipe, gain: float = GAIN) -> Report:
    findings, unchecked = check_recipe(recipe), ["The machine, the model and its episodes: leave out --static."]
    test = recipe.tasks.test
    try:
        count = 0 if test is None else BUILT_IN_TEST_TASKS.get(test)
        if count is None and str(test).startswith(("starter:", "analyst:", "smoldata")):
            unchecked.append(f"The size of {test}, which may need preparing.")
        else:
            count = len(load_tasks(str(test)).tasks) if count is None else count
            findings += check_evaluation(recipe, HeldOut(count), gain)
    except HarnessRLError as error:
        unchecked.append(f"The size of the test set: {error}")
    return Report(f"the settings of recipe {recipe.name}", ranked(findings), unchecked)


class RunExaminer:
    """Can be asked again and again while the run goes on."""

    def __init__(self, run: Path, gain: float = GAIN) -> None:
        self._run, self._gain, self._record = run, gain, RunRecord.read(run)
        self._recipe = load_recipe(self._record.recipe)
        self._engine = "vllm" if self._recipe.server.url else resolve_engine(self._record.policy)
        self._window = max(WINDOW, 2 * play_checks.FEWEST_GROUPS * self._recipe.group_size)
        self._episodes = RecentEpisodes(run, self._window)

    def examine(self) -> Report:
        recipe, steps, episodes = self._recipe, read_metrics(self._run), self._episodes.read()
        unchecked = self._gaps(steps, episodes)
        held_out = read_held_out(self._run, self._record, unchecked)
        size, latest = recipe.group_size, RunRecord.as_stored(self._run)
        start = from_steps(first_steps(steps), size) if steps else from_episodes(episodes, size, "the run so far")
        findings = [
            *self._baseline(held_out, start),
            *self._play(steps, episodes, start),
            *check_collapse(latest, list_checkpoints(self._run)),
            *check_refused_step(latest),
            *(check_steps(recipe, steps, self._engine) if steps else ()),
            *check_evaluation(recipe, held_out, self._gain, start.passed),
        ]
        # What was measured says more than what the settings lead one to expect.
        measured = {finding.id for finding in findings} | ({"update_lost"} if series(steps, KEPT_SHARE) else set())
        findings += [finding for finding in check_recipe(recipe) if finding.id not in measured]
        examined = f"{self._run}: its recipe, {len(steps)} steps and the last {len(episodes)} episodes"
        return Report(examined, ranked(findings), unchecked)

    def _baseline(self, held_out: HeldOut, start: Play) -> list[Finding]:
        if held_out.baseline and held_out.baseline.independent >= 30:
            passed, where = held_out.baseline, "the evaluation of the start policy"
        else:
            passed, where = start.passed, start.where
        return list(play_checks.check_baseline(self._recipe, passed, where))

    def _play(self, steps: list[Step], episodes: list[Played], start: Play) -> list[Finding]:
        recipe, size = self._recipe, self._recipe.group_size
        findings = list(play_checks.check_advantages(recipe, whole_groups(episodes, size)))
        stored = from_episodes(episodes, size, f"the last {len(episodes)} episodes")
        # The metrics count a group of partial grades as all wrong, though its grades differ.
        partial = any(0 < (episode.grade or 0) < 1 for episode in episodes)
        for play in [stored, *([from_steps(last_steps(steps, self._window), size)] if steps else [])]:
            findings += play_checks.check_endings(recipe, play)
            findings += play_checks.check_forks(recipe, play)
            findings += play_checks.check_failures(play)
            if (play is stored or not partial) and not recipe.distils(len(steps)):
                findings += play_checks.check_contrast(recipe, play, start.passed)
        return findings

    def _gaps(self, steps: list[Step], episodes: list[Played]) -> list[str]:
        groups = len(whole_groups(episodes, self._recipe.group_size))
        gaps = {
            "The baseline: the recipe has no published_pass_rate.": not self._recipe.published_pass_rate,
            f"Contrast and the bonus in stored episodes: only {groups} whole groups are kept.": (
                groups < play_checks.FEWEST_GROUPS
            ),
            f"The update that reaches the server: no step has {KEPT_SHARE}.": not series(steps, KEPT_SHARE),
            "Sampler against trainer on fresh samples: no step had one.": not series(steps, FRESH_GAP),
            f"Entropy and the trend: they need {FEWEST_STEPS} steps.": len(steps) < FEWEST_STEPS,
            f"{self._episodes.damaged} episode files that cannot be read.": self._episodes.damaged > 0,
        }
        return [gap for gap, holds in gaps.items() if holds]
