"""What a run's metrics show about the update and the sampler."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from harness_rl.rollout.records import RunRecord
from harness_rl.trainer.config.recipe import Recipe
from harness_rl.trainer.doctor.finding import Finding
from harness_rl.trainer.doctor.pace_checks import check_pace
from harness_rl.trainer.doctor.play import from_steps
from harness_rl.trainer.doctor.records import Step, first_steps, last_steps, series, span
from harness_rl.trainer.doctor.shares import Share

KEPT_SHARE = "sync/kept_share"
FRESH_GAP = "logprob_diff/mean"
FEWEST_STEPS = 6
"""For a trend."""


def check_steps(recipe: Recipe, steps: Sequence[Step], engine: str) -> list[Finding]:
    checks = (_update, _sampler, _staleness, _entropy, _divergence, _progress)
    return [*(finding for check in checks for finding in check(recipe, steps)), *check_pace(recipe, steps, engine)]


def check_refused_step(record: RunRecord) -> Iterator[Finding]:
    """Such a step leaves no metrics."""
    if record.diverged:
        fix = "Mend that, and go on from the last saved step with `trainer --resume`."
        yield Finding("diverged", "critical", f"The run stopped because {record.diverged}.", fix, 1.0)


def _lately(steps: Sequence[Step], name: str) -> float | None:
    """A median, so that one odd step is no finding."""
    values = series(steps, name)[-5:]
    return median(values) if values else None


def _update(recipe: Recipe, steps: Sequence[Step]) -> Iterator[Finding]:
    # With every weight trained, what is rounded away is hidden from the trainer's own passes too, until it has grown.
    if recipe.lora and (kept := _lately(steps, KEPT_SHARE)) is not None and kept < 0.8:
        yield Finding(
            "update_lost",
            "critical" if kept < 0.5 else "warning",
            f"Only {kept:.0%} of the trainer's update is in the weights that the server gets ({KEPT_SHARE}).",
            "Set rounding=stochastic." if recipe.rounding == "nearest" else "Set sync=adapter, or raise learning_rate.",
            1 - kept,
        )


def _sampler(recipe: Recipe, steps: Sequence[Step]) -> Iterator[Finding]:
    fix = (
        "Check that the server has the same model, revision and dtype, is not quantized, and returns "
        "log-probabilities after temperature. Leave server.url unset to get one that does."
    )
    allowed = 0.005 if recipe.dtype == "float32" else 0.05
    if (gap := _lately(steps, FRESH_GAP)) is not None and gap > allowed:
        evidence = (
            f"On samples from the current weights, sampler and trainer differ by {gap:.2g} in a token's "
            f"log-probability ({FRESH_GAP}); {recipe.dtype} explains up to {allowed:g}."
        )
        yield Finding("sampler_mismatch", "critical" if gap > 3 * allowed else "warning", evidence, fix, 0.7)
    # Its expectation is 1 even for stale samples, so this also works in a run that never trains on a fresh one.
    name = "sampling/importance_sampling_ratio/mean"
    if len(series(steps, name)) >= 3 and (ratio := _lately(steps, name)) is not None and abs(ratio - 1) > 0.05:
        evidence = f"The mean importance ratio is {ratio:.3g}, and is 1 when the sampler's probabilities are true."
        yield Finding("sampler_mismatch", "critical" if abs(ratio - 1) > 0.2 else "warning", evidence, fix, 0.6)


def _staleness(recipe: Recipe, steps: Sequence[Step]) -> Iterator[Finding]:
    recent = last_steps(steps)
    dropped = sum(series(recent, "sample/dropped_stale_count")) + sum(series(recent, "failures/stale_count"))
    share = Share(dropped, dropped + sum(series(recent, "batch/samples_per_step")), recipe.group_size)
    if share.reaches(0.2):
        size = "groups_per_step" if recipe.groups_per_step else "rows_per_step"
        yield Finding(
            "staleness",
            "critical" if share.value >= 0.5 else "warning",
            f"In {span(recent)}, {share} samples were thrown away for being over {recipe.max_staleness} updates old.",
            f"Lower in_flight, or raise {size} from {getattr(recipe, size)} or max_staleness from "
            f"{recipe.max_staleness}.",
            share.value,
        )
    clipped, age = _lately(steps, "clip_ratio/region_mean") or 0, _lately(steps, "sample/staleness_mean") or 0
    if age > 8 or (clipped > 0.1 and age >= 1):
        evidence = f"Samples are {age:.1f} updates old when trained on, and {clipped:.0%} of their tokens are clipped."
        yield Finding("staleness", "warning", evidence, "Lower max_staleness or learning_rate.", clipped)


def _entropy(recipe: Recipe, steps: Sequence[Step]) -> Iterator[Finding]:
    values = series(steps, "entropy")
    if len(values) < FEWEST_STEPS:
        return
    width = min(5, len(values) // 2)
    start, now = median(values[:width]), median(values[-width:])
    half = len(steps) // 2
    before = from_steps(first_steps(steps[:half]), recipe.group_size).passed
    passed = from_steps(last_steps(steps[half:]), recipe.group_size).passed
    # A policy grows surer as it learns, and one that has mastered its tasks is right to be sure.
    floor = 0.05 if passed.value > before.value + 0.1 else 0.2
    if now < max(floor * start, 0.001) and passed.value < 0.9:
        yield Finding(
            "entropy_collapse",
            "warning",
            f"Entropy went from {start:.2g} to {now:.2g} a token while the pass rate is {passed.value:.0%}: the policy "
            "has stopped trying other answers.",
            f"Lower learning_rate from {recipe.learning_rate:g}, or raise temperature from {recipe.temperature:g}.",
            0.6,
        )


def _divergence(recipe: Recipe, steps: Sequence[Step]) -> Iterator[Finding]:
    # metrics.jsonl leaves out a number that is not finite.
    if lost := [name for name in ("loss", "grad_norm") if series(steps, name) and name not in steps[-1]]:
        evidence = f"At {span(steps[-1:])}, {lost[0]} is not a finite number."
        yield Finding("diverged", "critical", evidence, f"Lower learning_rate from {recipe.learning_rate:g}.", 1.0)


def _margin(*shares: Share) -> float:
    """Of the difference between two, at about 95%."""
    return math.hypot(*((share.bounds[1] - share.bounds[0]) / 2 for share in shares))


def _progress(recipe: Recipe, steps: Sequence[Step]) -> Iterator[Finding]:
    half = len(steps) // 2
    if half < FEWEST_STEPS // 2:
        return
    early = from_steps(first_steps(steps[:half], 2048), recipe.group_size)
    late = from_steps(last_steps(steps[half:], 2048), recipe.group_size)
    if not early.passed.total or not late.passed.total:
        return
    change = late.passed.value - early.passed.value
    margin = _margin(early.passed, late.passed)
    # On some sets a task is nearly always or never passed, so that a whole group is worth one draw.
    by_group = [Share(p.passed.hits / recipe.group_size, p.passed.total / recipe.group_size) for p in (early, late)]
    evidence = (
        f"The pass rate was {early.passed.value:.0%} in {early.where} and {late.passed.value:.0%} in {late.where}."
    )
    # Training looks after every step, so a fall must clear a wider margin than one look would need.
    if change < -max(0.1, 1.5 * _margin(*by_group)):
        fix = f"Lower learning_rate from {recipe.learning_rate:g}, and evaluate the earlier checkpoints."
        yield Finding("getting_worse", "critical", evidence, fix, -change)
    elif len(steps) >= 100 and margin < 0.07 and change < 0.02 and late.passed.value < 0.9:
        fix = f"Fix any other finding first; failing that, raise learning_rate from {recipe.learning_rate:g}."
        yield Finding("no_progress", "warning", evidence, fix)
