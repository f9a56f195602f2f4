"""The `evaluator` command. Each subcommand imports what it needs, so that none waits for another's libraries."""

import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

from cyclopts import App, Parameter

from harness_rl.common.commands import run_command
from harness_rl.common.errors import InputError, exit_on_error
from harness_rl.common.network import bypass_proxy
from harness_rl.common.terminal import say, show, show_json
from harness_rl.evaluator.running.request import Playing, Request
from harness_rl.rollout.startup import start_quickly

TOO_INCOMPLETE = 3

app = App(
    name="evaluator",
    help="Did training help? Play held-out tasks with a run's first and last policy, and compare them task by task.",
    default_parameter=Parameter(negative=(), show_default=False),
)
NoClusters = Annotated[
    bool, Parameter(help="Treat tasks of one source as independent. The result is then about these sources only.")
]
Json = Annotated[bool, Parameter(help="Print JSON, and nothing else, on stdout.")]


@app.default
def evaluate(
    *,
    request: Annotated[Request, Parameter(name="*")] = Request(),  # noqa: B008
    json: Json = False,
) -> int:
    from harness_rl.evaluator.running.evaluate import evaluate
    from harness_rl.rollout.episode import UNATTRIBUTED

    bypass_proxy(request.server)
    with redirect_stdout(sys.stderr):
        evaluation = evaluate(request)
    show_json(evaluation.json()) if json else show(evaluation.text())
    scores = [score for part in (evaluation, evaluation.greedy) if part for score in part.scores]
    if any(cause not in UNATTRIBUTED for score in scores for cause in score.failed):
        say("The same command plays the ungraded episodes again.")
    where = (
        f" {shlex.quote(str(evaluation.home))}" if request.out or request.run or request.model or request.url else ""
    )
    say(f"\nNext: `evaluator report{where}` writes this as a page, and `evaluator view{where}` shows the episodes.")
    return 0 if evaluation.complete else TOO_INCOMPLETE


@app.command
def compare(
    a: Path,
    b: Path,
    /,
    *more: Path,
    score: tuple[str, ...] = (),
    agent: tuple[str, ...] = (),
    intersect: bool = False,
    no_clusters: NoClusters = False,
    json: Json = False,
) -> int:
    """Say whether B is better than A, from results that already exist. Given runs, pool the seeds of each recipe.

    Parameters
    ----------
    a
        An evaluation folder; the results of Harbor, Terminal-Bench, inspect_ai, lm-eval, verifiers or NeMo Gym; or a
        CSV or JSON Lines file with the columns task and correct; or a run.
    b
        Another.
    more
        More runs. Each recipe among the runs is held against its own start, and against the first recipe.
    score
        The scorer, metric, filter, reward or column that is the grade. Give it twice for one of A and one of B.
    agent
        The agent or model, where a job ran several. Give it twice for one of A and one of B.
    intersect
        Where the task sets differ, compare the tasks that they share.
    """
    from harness_rl.evaluator.analysis import comparison
    from harness_rl.evaluator.analysis.study import compare_runs
    from harness_rl.evaluator.results.readers import read_results
    from harness_rl.evaluator.text import terminal
    from harness_rl.evaluator.text.study import render_study
    from harness_rl.rollout.records import is_run

    if more or (is_run(a) and is_run(b)):
        if score or agent:
            raise InputError("--score and --agent choose among other tools' results; a run has one of each")
        study = compare_runs([a, b, *more], intersect=intersect, no_clusters=no_clusters)
        show_json(study.as_json()) if json else show(render_study(study))
        return 0 if study.complete else TOO_INCOMPLETE
    choices = zip((a, b), _for_each_side("--score", score), _for_each_side("--agent", agent), strict=True)
    sides = [read_results(path, score=its_score, agent=its_agent) for path, its_score, its_agent in choices]
    if sides[0].name == sides[1].name:
        sides = [replace(side, name=name) for side, name in zip(sides, _told_apart(a, b), strict=True)]
    if no_clusters:
        sides = [replace(side, clusters={}) for side in sides]
    result = comparison.compare(*sides, intersect=intersect)
    show_json(result.model_dump()) if json else show(terminal.render([result.a, result.b], [result], result.notes))
    return 0 if result.verdict else TOO_INCOMPLETE


def _for_each_side(flag: str, given: tuple[str, ...]) -> tuple[str | None, str | None]:
    if len(given) > 2:
        raise InputError(f"{flag} is given {len(given)} times; give it once for both sides, or twice for A and for B")
    return (given[0] or None, given[-1] or None) if given else (None, None)


def _told_apart(a: Path, b: Path) -> tuple[str, str]:
    """What is left of two paths without the start and the end that they share."""
    left, right = a.parts, b.parts
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(len(left), len(right)) > 1 and left[end] == right[end]:
            left, right = left[rest], right[rest]
    return str(Path(*left)), str(Path(*right))


@app.command
def power(
    *,
    gain: tuple[str, ...] = (),
    tasks: tuple[int, ...] = (),
    attempts: tuple[int, ...] = (1, 2, 4, 8),
    like: Path | None = None,
    score: str | None = None,
    agent: str | None = None,
    baseline: str | None = None,
    consistency: float | None = None,
    tasks_per_source: float | None = None,
    source_correlation: float | None = None,
    comparisons: int | None = None,
    power: str | None = None,
    json: Json = False,
) -> None:
    """Say how many tasks and attempts it takes to show a gain.

    Parameters
    ----------
    gain
        The gain to be shown, as 0.05, 5 or 5%; may be repeated.
    tasks
        Give the smallest gain that this many tasks can show; may be repeated.
    attempts
        Episodes for each task; may be repeated. Default: 1, 2, 4 and 8.
    like
        Results from which to take the baseline, the consistency and the size of sources.
    score
        With --like, which of several scores.
    agent
        With --like, which of several agents.
    baseline
        The pass rate before the gain. Default: 30%.
    consistency
        The correlation between two attempts at one task. Default: 0.5.
    tasks_per_source
        How many tasks share a source. Default: 1.
    source_correlation
        The correlation between the gains on two tasks of one source. Default: 0.05.
    comparisons
        How many checkpoints will be tested. Default: 1.
    power
        The chance of finding the gain. Default: 80%.
    """
    from harness_rl.evaluator.analysis import planning
    from harness_rl.evaluator.analysis.stats.power import Design
    from harness_rl.evaluator.results.readers import read_results
    from harness_rl.evaluator.text.planning import render_plan

    given: dict[str, Any] = {
        "baseline": baseline and planning.share("--baseline", baseline),
        "power": power and planning.share("--power", power),
        "consistency": consistency,
        "tasks_per_source": tasks_per_source,
        "source_correlation": source_correlation,
        "comparisons": comparisons,
    }
    if (score or agent) and not like:
        raise InputError("--score and --agent choose among the results that --like names")
    design = planning.design_like(read_results(like, score=score, agent=agent)) if like else Design()
    design = replace(design, **{key: value for key, value in given.items() if value not in (None, "")})
    gains = [planning.share("--gain", text) for text in gain]
    if not gains and not tasks:
        gains, tasks = [usual for usual in (0.02, 0.05, 0.1, 0.15) if usual <= 1 - design.baseline], (100, 250, 1000)
    planning.check(design, gains, [*tasks, *attempts])
    answer = planning.plan(design, gains, tasks, attempts)
    show_json(answer) if json else show(render_plan(design, answer, attempts))


@app.command
def watch(
    run: str | None = None,
    *,
    playing: Annotated[Playing, Parameter(name="*")] = Playing(),  # noqa: B008
    interval: float = 30,
    once: bool = False,
    push: bool = False,
) -> int:
    """Evaluate each checkpoint of a run on its validation tasks, as they appear, until the run has finished.

    Parameters
    ----------
    run
        A run's folder or Hub repository. Default: the latest under ./runs.
    interval
        Seconds between looks for a new checkpoint. Default: 30.
    once
        Fill in what is missing now, then stop.
    push
        Upload eval/summary.json to the run's repository after each checkpoint.
    """
    from harness_rl.evaluator.running.watch import watch

    if not 0 < interval <= 86400:
        raise InputError(f"--interval must be above 0 and at most a day, not {interval:g} seconds")
    bypass_proxy(playing.server)
    return 0 if watch(run, playing, interval=interval, once=once, push=push) else TOO_INCOMPLETE


@app.command
def report(folder: Path | None = None, *more: Path, out: Path | None = None) -> None:
    """Write the results of a run, or of several, as one self-contained HTML page.

    Parameters
    ----------
    folder
        A run, or a folder of evaluations. Default: the latest run under ./runs.
    more
        More runs. The seeds of each recipe are pooled, and all curves are drawn together.
    out
        The page's path. Default: report.html in that folder, or for several runs in the working directory.
    """
    from harness_rl.evaluator.pages.report import write_report, write_study_report
    from harness_rl.evaluator.results.runs import results_root

    root = results_root(folder)
    show(str(write_study_report([root, *more], out) if more else write_report(root, out)))


@app.command
def view(folder: Path | None = None, *, port: int | None = None) -> None:
    """Browse a run's training and evaluation episodes, on this machine only.

    Parameters
    ----------
    folder
        A run, or a folder of evaluations. Default: the latest run under ./runs.
    port
        Default: 8765, or a free one if that is taken.
    """
    from harness_rl.evaluator.pages.viewer import serve
    from harness_rl.evaluator.results.runs import results_root

    serve(results_root(folder), port)


@app.command
def atif(source: Path, out: Path, /, *, tokens: bool = False) -> None:
    """Write episodes as trajectories in ATIF, the format that Harbor's tools read.

    Parameters
    ----------
    source
        A run, for its training episodes; an evaluation folder; or one episode's file.
    out
        A new folder, which gets a file for each episode.
    tokens
        Add each reply's token ids and log-probabilities, and the ids of its whole prompt.
    """
    from harness_rl.evaluator.results.trajectories import write_trajectories

    show(f"Trajectories written to {out}: {write_trajectories(source, out, tokens=tokens):,}.")


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Stop as for Ctrl-C, which asyncio turns into an orderly cancellation."""
    signal.raise_signal(signal.SIGINT)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit code."""
    return run_command(app, arguments)


def main() -> None:
    start_quickly()
    # A script's background commands inherit an ignored SIGINT, and asyncio would then not stop in an orderly way.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt)
    with exit_on_error():
        sys.exit(run())
