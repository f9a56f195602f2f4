"""TRL's rollout loop, made to outlast a bad episode and to stop for a bad run.

TRL's harness loop is private, as are its metric sinks and its place in the data set. Every reach into them from the
rollout process is in this module.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from typing import Any, Literal, get_args

import numpy as np
from trl.experimental.async_grpo.openenv_harness import CaptureContractError, _HarnessRolloutLoop

from harness_rl.reward import group_advantages
from harness_rl.rollout.episode import Cause, Ending, Episode, Failure
from harness_rl.rollout.failures import FailureWatch
from harness_rl.rollout.trl.sessions import Prompt, Sessions

logger = logging.getLogger(__name__)


class ResilientHarnessRolloutLoop(_HarnessRolloutLoop):
    """Set as `loop_cls` of a `HarnessAsyncGRPOTrainer`. It works with any session factory.

    A corrupt capture is dropped instead of ending the run, and `FailureWatch` ends the run when failures persist.
    Advantages are centred, and scaled only as `scale_advantages` says; see `group_advantages`.
    """

    scale_advantages: bool | Literal["mean"] = False
    train_on: Literal["all", "better"] = "all"
    """`better` leaves out the episodes that are not above their group's mean."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.first_position: int = options.get("dataset_start_index", 0)
        """How many prompts earlier parts of this run consumed."""
        self.consumed: set[int] = set()
        """Later positions that they consumed too, and that are passed over."""
        self.in_flight = 0
        self._failures = FailureWatch()
        self._graded: dict[int, list[Episode]] = {}
        self._sessions = self._factory if isinstance(self._factory, Sessions) else None
        if self._sessions:
            self._sessions.on_episode = lambda episode: self._loop.call_soon_threadsafe(self.on_episode, episode)
            base = self._sessions.model or self.model_name
            self._sessions.policy = lambda: (self._request_model if self.lora_name else base, self.model_version)
        if multiprocessing.parent_process() and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the trainer saves first, and then stops us
            threading.Thread(target=self._follow_parent, daemon=True).start()

    async def generate_one(self, prompt: Prompt, tools: list[Any], group_id: int = 0) -> Any:
        self.in_flight += 1
        try:
            rollout = await super().generate_one(prompt, tools, self.first_position + group_id)
        except CaptureContractError as error:
            logger.warning("dropped a corrupt capture: %s", error)
            rollout = self._EMPTY_ROLLOUT
            self._failures.record(Failure(cause="capture", detail=str(error)))
            self.count("failures/capture_count")
        else:
            if not self._sessions:
                lost = Failure(cause="harness", detail="the session failed; the warnings above say how")
                self._failures.record(lost if rollout is self._EMPTY_ROLLOUT else None)
        finally:
            self.in_flight -= 1
        if self._sessions and self._sessions.error:
            raise self._sessions.error
        self._failures.check()
        return rollout

    def compute_advantages(self, group: Any) -> np.ndarray:
        position = self.first_position + group.group_id
        self.on_group(position, self._graded.pop(position, []))
        rewards = [None if np.isnan(reward) else float(reward) for reward in group.rewards]
        return np.array(group_advantages(rewards, scale=self.scale_advantages))

    async def _score_group(self, group: Any) -> list[Any]:
        samples = await super()._score_group(group)
        return [sample for sample in samples if self.train_on == "all" or sample.advantage > 0]

    def on_episode(self, episode: Episode) -> None:
        """Called on the event loop for each episode of our `SessionFactory`, graded or not."""
        self._failures.record(episode.failure)
        self.count("episode_count")
        failures = [failure.cause for failure in (*episode.retried, episode.failure) if failure]
        for cause in get_args(Cause):
            self.count(f"failures/{cause}_count", failures.count(cause))
        if episode.grade is not None:
            self._graded.setdefault(episode.group or 0, []).append(episode)
            for ending in get_args(Ending):
                self.average(f"endings/{ending}", episode.ending == ending)

    def on_group(self, position: int, graded: list[Episode], weight: float = 1.0) -> None:
        """Called when a group is whole. Its quick episodes end first, and alone would give a biased pass rate."""
        for episode in graded:
            self.average("pass_rate", (episode.grade or 0) >= 1, weight)
            self.average("tool_calls", episode.tool_call_count, weight)

    def count(self, name: str, amount: float = 1) -> None:
        """Add to a metric that is summed over a step. TRL sums those whose name has the word `count`."""
        self._counters[name] += amount

    def average(self, name: str, value: float, weight: float = 1.0) -> None:
        """Add to a metric that is averaged over a step."""
        self._rates[name][0] += value * weight
        self._rates[name][1] += weight

    @property
    def blocked_by(self) -> str | None:
        """Why no further episode is being started, unless it is that enough are in flight."""
        if self.in_flight >= self._kv_cap:
            return "the server's cache is full" if self._kv_cap < self.config.max_concurrent_rollouts else None
        if self._fits_token_allowance():
            return None
        return "ahead of the trainer" if self._tokens_per_rollout else "measuring the first group"

    def _repeat_iterator(self) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
        """Not through `filter_prompt`: a whole pass over a small set can be consumed, and TRL would raise at that."""
        for group_id, repeats in groupby(super()._repeat_iterator(), key=lambda item: item[0]):
            if self.first_position + group_id in self.consumed:
                yield group_id, next(repeats)[1], None
            else:
                yield from repeats

    async def _run_loops(self, stop_event: asyncio.Event) -> None:
        """TRL reports each episode that a stop cuts short as a failure."""

        def running(_: logging.LogRecord) -> bool:
            return not stop_event.is_set()

        with ExitStack() as stack:
            for stock in _HarnessRolloutLoop.__mro__[:2]:
                logging.getLogger(stock.__module__).addFilter(running)
                stack.callback(logging.getLogger(stock.__module__).removeFilter, running)
            await super()._run_loops(stop_event)

    async def close(self) -> None:
        if self._sessions:
            await asyncio.to_thread(self._sessions.close)
        # Nobody reads these any more, and an exit that waits to flush them is killed after 15 s.
        self.rollout_buffer.cancel_join_thread()
        self._metrics_queue.cancel_join_thread()

    async def _control_loop(self, stop_event: asyncio.Event) -> None:
        """TRL would complain every five seconds of a server that reports no load, such as the CPU server."""
        async with self.session.get(f"{self.vllm_server_url}/metrics") as response:
            reported = response.status != 404
        if reported:
            await super()._control_loop(stop_event)

    def _follow_parent(self) -> None:
        """A daemon process outlives a parent that is killed outright, and its sandboxes with it."""
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stop_event.set)
        time.sleep(10)
        os._exit(1)
