"""Is a gain more than sharper sampling?

Training can raise a sampled score just by making the likeliest reply likelier. That leaves the greedy score as it was.
"""

from collections.abc import Sequence

import numpy as np

from harness_rl.evaluator.analysis.comparison import Comparison, Sharpening
from harness_rl.evaluator.analysis.stats.intervals import Floats, difference_interval
from harness_rl.evaluator.analysis.stats.seeds import pooled_mean
from harness_rl.evaluator.results.model import Results, Tally, cluster_ids

Pairs = Sequence[Sequence[tuple[Results, Results]]]
"""The A and B behind a comparison, as a table whose rows and columns are independent runs."""


def sharpening(sampled: Comparison, greedy: Comparison, sampled_pairs: Pairs, greedy_pairs: Pairs) -> Sharpening:
    """Call it once both comparisons have their final verdicts."""
    found = _finding(sampled, greedy)
    everything = [side for pairs in (sampled_pairs, greedy_pairs) for row in pairs for pair in row for side in pair]
    tasks = sorted(set.intersection(*(each.tasks for each in everything)))
    if found.finding is None or not tasks:
        return found
    lost = _gains(sampled_pairs, tasks) - _gains(greedy_pairs, tasks)
    graded = ~np.isnan(lost)
    if graded.any(axis=-1).all():
        clusters, used = cluster_ids(tasks, everything[0].clusters), graded.any(axis=(0, 1))
        pooled = pooled_mean(lost, clusters)
        # Halved, since a difference of differences runs from -2 to 2.
        low, high = difference_interval(np.nanmean(lost[..., used], axis=(0, 1)) / 2, clusters[used], 1)
        found.difference, found.interval = pooled.value, pooled.widen((2 * low, 2 * high), (-2, 2))
    return found


def _gains(pairs: Pairs, tasks: list[str]) -> Floats:
    def rates(results: Results) -> Floats:
        return Tally(results.only(set(tasks)), tasks).rate

    return np.array([[rates(b) - rates(a) for a, b in row] for row in pairs])


def _finding(sampled: Comparison, greedy: Comparison) -> Sharpening:
    a, b = greedy.a.name, greedy.b.name
    match sampled.verdict, greedy.verdict:
        case (None, _) | (_, None):
            said = f"Too little was graded to say whether a gain of {b} is more than sharper sampling."
            return Sharpening(finding=None, conclusion=said)
        case "better", "better":
            said = f"The gain is more than sharper sampling: {b} is still better when it and {a} decode greedily."
            return Sharpening(finding="more_than_sharpening", conclusion=said)
        case _, "better":
            said = f"{b} shows a gain only when it and {a} decode greedily. That gain is more than sharper sampling."
            return Sharpening(finding="more_than_sharpening", conclusion=said)
        case "better", "worse":
            said = f"The gain is only sharper sampling: {b} is worse when it and {a} decode greedily."
            return Sharpening(finding="only_sharpening", conclusion=said)
        case "better", _:
            said = (
                f"The gain may be only sharper sampling: {b} is not shown to be better when it and {a} decode greedily."
            )
            return Sharpening(finding="not_shown", conclusion=said)
    said = f"{b} is not shown to be better than {a}, sampled or greedy, so the question of sharper sampling is open."
    return Sharpening(finding="no_gain", conclusion=said)
