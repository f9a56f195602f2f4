"""Watches a run: restarts a broken server, turns a signal into a clean stop, and does not let a stall stay silent."""

import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from harness_rl.rollout.serving import PolicyServer
from harness_rl.sandbox_prep.errors import HarnessRLError
from harness_rl.trainer.display import say
from harness_rl.trainer.run import Run
from harness_rl.trainer.training_loop import STATUS_FILE, Status

_SERVER_CHECK_SECONDS = 5
_QUIET_SECONDS = 60
"""With no episode graded for so long, the server must show that it can still sample a token."""
_TOKEN_SECONDS = 120
_RESTARTS_PER_STEP = 3
_GRACE_SECONDS = 180


class StoppedError(HarnessRLError):
    """The run was told to stop, or stopped making progress."""


class TimeUp(Exception):
    """The recipe's `minutes` have passed, which ends a run as its last step does."""


class Supervisor:
    """`check` is called between steps, where the weights are whole and stopping or restarting is safe."""

    def __init__(self, run: Run, server: PolicyServer) -> None:
        self._run, self._server = run, server
        self._stop: StoppedError | None = None
        self._restarts = 0
        self._started = self._progressed = self._server_checked = time.monotonic()
        self._graded, self._last_sign_of_life = 0, self._started
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def progressed(self) -> None:
        self._progressed, self._restarts = time.monotonic(), 0

    def abort(self, reason: str) -> None:
        """From any thread: the run cannot go on, and the trainer may be stuck. Returns if it stops by itself."""
        self._stop = StoppedError(reason)
        if not self._closed.wait(_GRACE_SECONDS):
            # The trainer is stuck inside a step, where nothing can be saved. Its children follow it out.
            say(f"error: {reason}")
            os._exit(1)

    def check(self, resend_weights: Callable[[], None]) -> None:
        if self._stop:
            raise self._stop
        if self._run.recipe.minutes and time.monotonic() - self._started > 60 * self._run.recipe.minutes:
            raise TimeUp
        if time.monotonic() - self._server_checked > _SERVER_CHECK_SECONDS:
            self.revive_server(resend_weights)

    def revive_server(self, resend_weights: Callable[[], None]) -> bool:
        """Whether the server had to be restarted."""
        dead = not self._server.alive() or self._decayed()
        if dead:
            self._restarts += 1
            if self._restarts > _RESTARTS_PER_STEP:
                raise HarnessRLError(f"the policy server keeps dying; see {self._server.log}")
            say(f"warning: the policy server does not answer (see {self._server.log}); restarting it")
            self._server.restart()
            resend_weights()
        self._server_checked = time.monotonic()
        return dead

    def _decayed(self) -> bool:
        status = self.status()
        graded = status.episodes - status.failed
        if graded == self._graded and time.monotonic() - self._last_sign_of_life < _QUIET_SECONDS:
            return False
        working = graded != self._graded or self._server.generates(_TOKEN_SECONDS)
        self._graded, self._last_sign_of_life = graded, time.monotonic()
        return not working

    def status(self) -> Status:
        try:
            return Status.model_validate_json((self._run.scratch / STATUS_FILE).read_bytes())
        except OSError:
            return Status()

    def status_line(self) -> str:
        status = self.status()
        parts = [f"episodes {status.episodes}", f"in flight {status.in_flight}"]
        if status.recent:
            parts.insert(0, "reward {:.3f}  pass rate {:.0%}  tool calls {:.2f}".format(*status.recent))
        if status.failed:
            parts.append(f"failed {status.failed}")
        if status.groups_without_contrast >= 4:
            parts.append(f"(the last {status.groups_without_contrast} groups had no contrast)")
        if status.blocked_by:
            parts.append(f"({status.blocked_by})")
        return "  ".join(parts)

    def _on_signal(self, number: int, _: Any) -> None:
        if self._stop:
            raise KeyboardInterrupt
        self._stop = StoppedError(f"stopped by {signal.Signals(number).name}")
        self._stop.exit_code = 128 + number

    def _watch(self) -> None:
        minutes = self._run.recipe.stall_minutes
        while time.monotonic() - self._progressed < 60 * minutes:
            if self._closed.wait(1):
                return
        report = self._run.logs / "stall.txt"
        reason = f"no step for {minutes:g} minutes: {self.status_line()}; see {report}"
        with suppress(OSError), report.open("w") as file:
            print(f"rollouts: {self.status().model_dump_json()}", file=file)
            print(f"policy server: {'answers' if self._server.alive() else 'does not answer'}", file=file)
            print("trainer:", file=file, flush=True)
            faulthandler.dump_traceback(file)
        self.abort(reason)
