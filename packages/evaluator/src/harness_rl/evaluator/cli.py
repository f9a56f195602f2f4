"""The `evaluator` command. Each subcommand imports what it needs, so that none waits for another's libraries."""

import json as json_module
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from io import TextIOWrapper
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

from harness_rl.evaluator.running.request import Playing, Request
from harness_rl.rollout.startup import start_quickly
from harness_rl.sandbox_prep.errors import HarnessRLError, InputError, exit_on_error

TOO_INCOMPLETE = 3

app = App(
    name="evaluator",
    help="Did training help? Play held-out tasks with a run's first and last policy, and compare them task by task.",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
NoClusters = Annotated[
    bool, Parameter(help="Treat tasks of one source as independent. The result is then about these sources only.")
]
Json = Annotated[bool, Parameter(help="Print JSON, and nothing else, on stdout.")]


def _show(value: object) -> None:
    print(json_module.dumps(value, indent=2, allow_nan=False))


@app.default
def evaluate(
    *,
    request: Annotated[Request, Parameter(name="*")] = Request(),  # noqa: B008
    json: Json = False,
) -> int:
    from harness_rl.evaluator.running.evaluate import evaluate
    from harness_rl.evaluator.terminal import say

    with redirect_stdout(sys.stderr):
        evaluation = evaluate(request)
    _show(evaluation.json()) if json else print(evaluation.text(), flush=True)
    if any(score.failed for score in evaluation.scores):
        say("The same command plays the ungraded episodes again.")
    where = (
        f" {shlex.quote(str(evaluation.home))}" if request.out or request.run or request.model or request.url else ""
    )
    print(file=sys.stderr)
    say(f"Next: `evaluator report{where}` writes this as a page, and `evaluator view{where}` shows the episodes.")
    return 0 if evaluation.complete else TOO_INCOMPLETE


@app.command
def compare(
    a: Path, b: Path, /, *, intersect: bool = False, no_clusters: NoClusters = False, json: Json = False
) -> int:
    """Say whether B is better than A, from results that already exist.

    Parameters
    ----------
    a
        An evaluation folder, or a CSV or JSON Lines file with the columns task and correct.
    b
        Another.
    intersect
        Where the task sets differ, compare the tasks that they share.
    """
    from harness_rl.evaluator import comparison, terminal
    from harness_rl.evaluator.readers import read_results

    sides = [read_results(a), read_results(b)]
    if sides[0].name == sides[1].name:
        sides = [replace(side, name=name) for side, name in zip(sides, _told_apart(a, b), strict=True)]
    if no_clusters:
        sides = [replace(side, clusters={}) for side in sides]
    result = comparison.compare(*sides, intersect=intersect)
    _show(result.model_dump()) if json else print(terminal.render([result.a, result.b], [result], result.notes))
    return 0 if result.verdict else TOO_INCOMPLETE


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
    from harness_rl.evaluator import planning
    from harness_rl.evaluator.readers import read_results
    from harness_rl.evaluator.stats.power import Design

    given: dict[str, Any] = {
        "baseline": baseline and planning.share("--baseline", baseline),
        "power": power and planning.share("--power", power),
        "consistency": consistency,
        "tasks_per_source": tasks_per_source,
        "source_correlation": source_correlation,
        "comparisons": comparisons,
    }
    design = planning.design_like(read_results(like)) if like else Design()
    design = replace(design, **{key: value for key, value in given.items() if value not in (None, "")})
    gains = [planning.share("--gain", text) for text in gain]
    if not gains and not tasks:
        gains, tasks = [usual for usual in (0.02, 0.05, 0.1, 0.15) if usual <= 1 - design.baseline], (100, 250, 1000)
    planning.check(design, gains, [*tasks, *attempts])
    answer = planning.plan(design, gains, tasks, attempts)
    _show(answer) if json else print(planning.render(design, answer, attempts))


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
    return 0 if watch(run, playing, interval=interval, once=once, push=push) else TOO_INCOMPLETE


@app.command
def report(folder: Path | None = None, *, out: Path | None = None) -> None:
    """Write a run's results as one self-contained HTML page.

    Parameters
    ----------
    folder
        A run, or a folder of evaluations. Default: the latest run under ./runs.
    out
        The page's path. Default: report.html in that folder.
    """
    from harness_rl.evaluator.pages.report import write_report
    from harness_rl.evaluator.runs import results_root

    print(write_report(results_root(folder), out))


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
    from harness_rl.evaluator.runs import results_root

    serve(results_root(folder), port)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Stop as for Ctrl-C, which asyncio turns into an orderly cancellation."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(number, frame)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit code."""
    try:
        return app(arguments, exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        raise InputError(f"{error} See `evaluator --help`.") from None
    except OSError as error:
        raise HarnessRLError(str(error)) from None


def main() -> None:
    start_quickly()
    signal.signal(signal.SIGTERM, _interrupt)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with exit_on_error():
        sys.exit(run())
