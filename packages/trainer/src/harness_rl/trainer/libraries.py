"""How the libraries under the trainer use the machine and the terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness_rl.rollout.startup import start_quickly


def tune_libraries(engine: str) -> None:
    """Call before torch is imported."""
    start_quickly()
    # Threads that spin while they wait for each other crawl as soon as anything else wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    if engine == "cpu":
        # TRL imports vLLM wherever it is installed, which takes seconds and complains of the missing GPU.
        sys.modules.setdefault("vllm", None)  # type: ignore[arg-type]


def for_warnings(handler: logging.Handler) -> logging.Handler:
    handler.setLevel(logging.WARNING)  # Harbor sets its own loggers to DEBUG
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    return handler


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """The libraries' warnings go to the log, so that the terminal shows the run."""
    import transformers

    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    transformers.logging.disable_progress_bar()
    handler = for_warnings(logging.FileHandler(path, encoding="utf-8"))
    logging.root.addHandler(handler)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        logging.root.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def children_complaining_to(path: Path) -> Iterator[None]:
    """A process started in this block keeps `path` as its stderr, so its tracebacks cannot tear the display."""
    ours = os.dup(2)
    try:
        with path.open("a") as log:
            os.dup2(log.fileno(), 2)
        yield
    finally:
        os.dup2(ours, 2)
        os.close(ours)
