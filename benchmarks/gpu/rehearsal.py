"""A dress rehearsal of `trainer --recipe lfm` on one GPU of 80 GB, through the real commands.

    uv run python benchmarks/gpu/rehearsal.py runs/rehearsal

For each kind of sync it trains, stops the run as Ctrl-C would, resumes it, evaluates it, exports it and serves the
export. Only the model's location and the data's differ from the recipe: the tasks are a look-alike of SmolDataEnvs on a
loopback Hub. Where LFM2.5-2.6B's weights cannot be fetched, `fit.py` and `grow.py` make a stand-in. The same
command goes on from the last phase that ended. It exits with 1 if a requirement is not met.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import pynvml
import rehearsal_report

from harness_rl.common.errors import HarnessRLError
from harness_rl.common.storage import cache_dir
from harness_rl.common.telemetry import switch_off_telemetry
from harness_rl.rollout.records import read_metrics
from harness_rl.rollout.serving import fetch_model
from harness_rl.trainer.config.loader import load_recipe
from support.smoldata import serve_look_alike

PHASES = ("stop", "resume", "evaluate", "export", "serve")
SMALL_DATA = {"train": 40, "validation": 8, "test": 8, "tables": 4, "large_mb": (1,)}
HERE = Path(__file__).parent


def program(name):
    return shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def first_card():
    """None without an NVIDIA driver."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByIndex(0)
    return None


class Commands:
    """Runs each command once, and keeps its output, its seconds and the card's peak memory in `folder`."""

    def __init__(self, folder, environment):
        self.folder, self._environment, self._card = folder, environment, first_card()
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, phase, *command, interrupt_when=None):
        if (record := self.folder / f"{phase}.json").exists():
            return
        print(f"{self.folder.name}, {phase}: {' '.join(map(str, command))}", flush=True)
        words = [program(command[0]), *map(str, command[1:])]
        began, peak, interrupted = time.monotonic(), 0, False
        with (self.folder / f"{phase}.out").open("w") as output:
            process = subprocess.Popen(words, stdout=output, env=self._environment)
            while process.poll() is None:
                time.sleep(0.25)
                peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(self._card).used if self._card else 0)
                if interrupt_when and not interrupted and (interrupted := interrupt_when()):
                    process.send_signal(signal.SIGINT)
        if process.returncode != (130 if interrupt_when else 0):
            sys.exit(f"{phase} ended with exit code {process.returncode}")
        record.write_text(json.dumps({"seconds": time.monotonic() - began, "peak_gib": peak / 2**30}))


@contextmanager
def look_alike(folder, small):
    """Variables for commands that are to use it. They get a cache of their own, or a real run would find its tasks."""
    cache, programs = folder.resolve() / "cache", cache_dir() / "programs"
    cache.mkdir(parents=True, exist_ok=True)
    programs.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (cache / "programs").symlink_to(programs)
    with serve_look_alike(**(SMALL_DATA if small else {})) as served:
        yield served.env | {"HARNESS_RL_CACHE": str(cache)}


def find_model(folder, environment, small):
    if not small:
        try:
            return fetch_model(load_recipe("lfm").policy)
        except HarnessRLError as error:
            print(f"{error}\nA stand-in of the same shape takes its place.", flush=True)
    commands = Commands(folder / "model", environment)
    fitted, grown = commands.folder / "small", commands.folder / "weights"
    commands.run("fit", sys.executable, HERE / "fit.py", fitted)
    commands.run("grow", sys.executable, HERE / "grow.py", fitted, grown, *["--small"] * small)
    print(*((commands.folder / f"{phase}.out").read_text() for phase in ("fit", "grow")), sep="", end="", flush=True)
    return grown.resolve()


def rehearse(commands, settings, arguments):
    run, export = commands.folder / "run", commands.folder / "export"

    def half_done():
        return len(read_metrics(run)) >= arguments.steps // 2

    changes = [f"--set={setting}" for setting in settings]
    lines = {
        "stop": ("trainer", "--recipe", "lfm", "--out", run, "--steps", arguments.steps, *changes),
        "resume": ("trainer", "--resume", run),
        "evaluate": ("evaluator", "--run", run, "--n", arguments.n, "--json"),
        "export": ("trainer", "export", run, export, "--merged"),
        "serve": (sys.executable, HERE / "serve_export.py", run, export),
    }
    for phase in arguments.phases:
        commands.run(phase, *lines[phase], interrupt_when=half_done if phase == "stop" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sync", nargs="*", choices=("adapter", "merged"), default=("adapter", "merged"))
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--n", type=int, default=24, help="test tasks to evaluate")
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    parser.add_argument("--small", action="store_true", help="try this script without a GPU, on a tiny model")
    parser.add_argument("--set", action="append", default=[], help="a further change of the recipe")
    arguments = parser.parse_args()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # under a shell's `&`, the trainer would ignore it
    met = True
    with look_alike(arguments.folder, arguments.small) as variables:
        environment = os.environ | variables
        model = find_model(arguments.folder, environment, arguments.small)
        for sync in arguments.sync:
            commands = Commands(arguments.folder / sync, environment)
            rehearse(commands, [f"model={model}", "revision=none", f"sync={sync}", *arguments.set], arguments)
            met &= rehearsal_report.show(commands.folder, model)
    sys.exit(not met)


if __name__ == "__main__":
    switch_off_telemetry()
    main()
