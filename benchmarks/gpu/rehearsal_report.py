"""What a rehearsal measured, and whether it met its requirements. Prompts are judged from the captured tokens."""

import json
import re
from collections import Counter
from itertools import pairwise
from statistics import fmean, median

from tokenizers import Tokenizer

from harness_rl.rollout.records import RunPaths, RunRecord, read_episode, read_metrics

MOST_GAP = 0.1
"""Between trainer and sampler, in mean log-probability. For a random model, bfloat16 alone gives 0.045."""


def show(folder, model):
    """Print both, and say whether every requirement was met."""
    run = folder / "run"
    phases = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"), key=modified)}
    rows, cap = read_metrics(run), RunRecord.read(run).episode.max_tool_output_bytes
    trained = [read_episode(path) for path in RunPaths(run).episodes.rglob("*.json")]
    episodes = trained + [read_episode(path) for path in RunPaths(run).evaluations.glob("*/episodes/*.json")]
    failures = sum(bool(episode.failure) + len(episode.retried) for episode in episodes)
    extending = [extends(*pair) for episode in episodes for pair in pairwise(episode.turns)]
    results = list(tool_results(episodes, Tokenizer.from_file(str(model / "tokenizer.json"))))
    largest = max(len(result.encode()) for result in results)
    gaps = {row["step"]: row["logprob_diff/mean"] for row in rows if "logprob_diff/mean" in row}
    after_syncs = [gap for step, gap in gaps.items() if step > 1]

    # A start's first step also waits for the harnesses to start, and has no time of its own.
    timed = [row for row in rows if "perf/step_s" in row]
    hours, steps = sum(row["perf/step_s"] for row in timed) / 3600, {row["step"] for row in timed}
    figures = {
        "seconds": {name: round(phase["seconds"]) for name, phase in phases.items()},
        "the card's peak GiB": {name: round(phase["peak_gib"], 1) for name, phase in phases.items()},
        "the trainer's peak GiB": spread(rows, "perf/peak_memory_gib"),
        "seconds a step": spread(timed, "perf/step_s"),
        "  forward and backward": spread(timed, "perf/fwd_bwd_s"),
        "  waiting for episodes": spread(timed, "perf/rollout_wait_s"),
        "  sync": spread(timed, "perf/weight_sync_s"),
        "tokens a step": spread(rows, "batch/forwarded_tokens_per_step"),
        "longest row": spread(rows, "batch/row_tokens_max"),
        "groups a step": spread(rows, "batch/groups_per_step"),
        "lag": spread(rows, "sample/staleness_max"),
        "share of layers recomputed": spread(rows, "perf/recomputed_share"),
        "gap on the probe": spread(rows, "sync/probe_diff"),
        "episodes an hour, played": hourly(sum(row.get("episode_count", 0) for row in timed), hours),
        "episodes an hour, trained on": hourly(sum(episode.step in steps for episode in trained), hours),
        "model calls an episode": f"{fmean(e.model_calls for e in episodes):.1f}",
        "longest prompt": max(len(episode.turns[-1].prompt_ids) for episode in episodes if episode.turns),
        "pass rate": f"{fmean(episode.grade or 0 for episode in episodes):.0%}",
        "endings": dict(Counter(episode.ending for episode in episodes)),
        "fates": dict(Counter(episode.dropped or "trained on" for episode in trained)),
    }
    requirements = {
        f"{len(rows)} steps, of at least 5": len(rows) >= 5,
        f"{failures} failures in {len(episodes)} episodes": not failures,
        f"the largest of {len(results)} tool results has {largest} bytes, and the cap is {cap}": largest <= cap,
        f"{sum(extending)} of {len(extending)} prompts extend the one before": fmean(extending) >= 0.95,
        f"trainer and sampler differ by at most {max(after_syncs, default=0):.2g}, in {len(after_syncs)} steps after "
        "a sync": bool(after_syncs) and max(after_syncs) <= MOST_GAP,
    }
    if "evaluate" in phases:
        result = json.loads((folder / "evaluate.out").read_text())
        rates = " to ".join(f"{score['pass_rate']:.0%}" for score in result["scores"])
        requirements[f"the evaluator's verdict is {result['verdict']!r}, from {rates}"] = bool(result["verdict"])
    if "serve" in phases:
        start, final = json.loads((folder / "serve.out").read_text().splitlines()[-1]).values()
        sentence = f"the served export differs from the last checkpoint by {final:.2g} (from the base by {start:.2g})"
        requirements[sentence] = final <= MOST_GAP

    print(f"\n{folder.name} sync")
    print(*(f"  {name}: {value}" for name, value in figures.items()), sep="\n")
    print(*(f"  {'ok    ' if met else 'FAILED'} {name}" for name, met in requirements.items()), sep="\n", flush=True)
    return all(requirements.values())


def hourly(count, hours):
    return round(count / hours) if hours else "not measured"


def modified(path):
    return path.stat().st_mtime


def extends(before, turn):
    history = before.prompt_ids + before.sampled_ids
    return turn.prompt_ids[: len(history)] == history


def tool_results(episodes, tokenizer):
    for episode in episodes:
        if episode.turns:
            prompt = tokenizer.decode(episode.turns[-1].prompt_ids, skip_special_tokens=False)
            yield from re.findall(r"<\|im_start\|>tool\n(.*?)<\|im_end\|>", prompt, re.DOTALL)


def spread(rows, key):
    values = [row[key] for row in rows if key in row]
    return f"median {median(values):.6g}, from {min(values):.6g} to {max(values):.6g}" if values else "not measured"
