"""Continuous batching: one thread advances every running request, and takes in new ones between passes."""

import logging
import random
import threading
import weakref
from collections.abc import Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from harness_rl.rollout.serving.cpu.adapters import Adapter
from harness_rl.rollout.serving.cpu.backend import Backend, Chunk, State
from harness_rl.rollout.serving.cpu.drafts import Drafter, prompt_copies
from harness_rl.rollout.serving.cpu.prefix_cache import PrefixCache, shared_length
from harness_rl.rollout.serving.cpu.sampling import Sampling, sample, score
from harness_rl.rollout.serving.cpu.trails import Trail, Trails
from harness_rl.rollout.serving.wire import Token

_MOST_RUNNING = 32
_MOST_RESERVED_TOKENS = 32_768
_PROMPT_TOKENS_PER_PASS = 512
_WORTH_WAITING_TOKENS = 16
_TOKEN_COST = 0.12
"""The cost of one more token in a pass, as a share of the cost of the pass."""


@dataclass(eq=False)
class Job:
    """One request. Cancelling `done` drops it."""

    prompt: list[int]
    sampling: Sampling
    adapter: Adapter | None = None
    salt: str | None = None
    done: Future[None] = field(default_factory=Future)
    sampled: list[Token] = field(default_factory=list)
    scored: list[Token] = field(default_factory=list)
    cached: int = 0
    state: State = field(default_factory=State)
    following: Trail | None = None
    """The trail that gave the last token, while `state` is behind."""

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)
        self.random = random.Random(self.sampling.seed)
        self.copies = prompt_copies(self.prompt)
        # Weak, so that the cache does not keep an unloaded adapter in memory.
        self.version: Hashable = self.adapter and weakref.ref(self.adapter), self.salt
        self.trail_key: Hashable = self.version, hash(tuple(self.prompt))

    @property
    def stopped(self) -> bool:
        return bool(self.sampled) and self.sampled[-1].id in self.sampling.stop_tokens

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.sampled) == self.sampling.max_tokens


class Engine:
    def __init__(
        self, backend: Backend, cache_bytes: int = 512 * 2**20, *, drafts: bool = True, trails: bool = True
    ) -> None:
        self._backend = backend
        self._cache = PrefixCache(backend, cache_bytes)
        self._drafter = Drafter() if drafts and backend.rewinds else None
        self._trails = Trails(backend, cache_bytes) if trails and backend.rewinds else None
        self._changed = threading.Condition()
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._stale_cache = False
        self.paused = False
        self.passes = 0

    @property
    def load(self) -> int:
        return len(self._waiting) + len(self._running)

    def submit(self, job: Job) -> Future[None]:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        return job.done

    def set_paused(self, paused: bool, *, clear_cache: bool = False) -> None:
        with self._changed:
            self.paused = paused
            self._stale_cache |= clear_cache
            self._changed.notify()

    def run_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.load and not self.paused)
            self.step()

    @torch.inference_mode()
    def step(self) -> None:
        """One forward pass for each adapter in use."""
        self._admit()
        for adapter in dict.fromkeys(job.adapter for job in self._running):
            jobs = [job for job in self._running if job.adapter is adapter]
            try:
                self._advance(adapter, jobs)
            except Exception as error:
                logging.exception("A forward pass failed")
                for job in jobs:
                    with suppress(InvalidStateError):
                        job.done.set_exception(error)
        self._running = [job for job in self._running if not job.done.done()]

    def _admit(self) -> None:
        self._running = [job for job in self._running if not job.done.cancelled()]
        with self._changed:
            if self._stale_cache:
                self._cache.clear()
                if self._trails:
                    self._trails.clear()
                self._stale_cache = False
            waiting = self._waiting = [job for job in self._waiting if not job.done.done()]
        for job in list(waiting):
            reserved = sum(len(other.prompt) + other.sampling.max_tokens for other in (job, *self._running))
            if self._running and (len(self._running) >= _MOST_RUNNING or reserved > _MOST_RESERVED_TOKENS):
                break
            if job.sampling.prompt_logprobs is None:
                if self._shares_a_pending_prompt(job):
                    continue
                job.state = self._cache.take(job.version, job.prompt[:-1])
                job.cached = job.state.length
            self._running.append(job)
            waiting.remove(job)

    def _shares_a_pending_prompt(self, job: Job) -> bool:
        """Whether a running job is about to cache much of this prompt."""
        pending = [other for other in self._running if other.version == job.version and not other.sampled]
        shared = max((shared_length(job.prompt, other.prompt) for other in pending), default=0)
        return shared > self._cache.reusable(job.version, job.prompt[:-1]) + _WORTH_WAITING_TOKENS

    def _advance(self, adapter: Adapter | None, jobs: list[Job]) -> None:
        chunks: dict[Job, Chunk] = {}
        room = _PROMPT_TOKENS_PER_PASS
        jobs = self._leaders(jobs)
        if not jobs:
            return
        for job in jobs:
            if job.sampled or room > 0:
                chunks[job] = self._next_chunk(job, max(room, 1), len(jobs))
                room -= 0 if job.sampled else len(chunks[job].tokens)
        self.passes += 1
        results = self._backend.forward(adapter, list(chunks.values()))
        for (job, chunk), logits in zip(chunks.items(), results, strict=True):
            self._read(job, chunk, logits)

    def _leaders(self, jobs: list[Job]) -> list[Job]:
        """Take each job as far as the trails go. Of those that then stand at the same tokens, one needs the model."""
        if self._trails is None:
            return jobs
        leaders: dict[Hashable, Job] = {}
        for job in jobs:
            if job.sampling.prompt_logprobs is not None:
                leaders[job] = job
                continue
            while not job.finished and (trail := self._trails.find(job.trail_key, job.tokens)):
                job.following = trail
                self._draw(job, trail.logits[len(job.tokens)])
            if job.finished:
                with suppress(InvalidStateError):
                    job.done.set_result(None)
            elif leaders.setdefault((job.trail_key, *job.tokens), job) is job and job.following:
                job.state, job.following = self._backend.copy(job.following.state, len(job.tokens) - 1), None
        return list(leaders.values())

    def _draw(self, job: Job, logits: torch.Tensor) -> None:
        token = sample(logits, job.sampling, job.random.random())
        job.sampled.append(token)
        job.tokens.append(token.id)
        if self._drafter:
            self._drafter.learn(job.tokens)

    def _next_chunk(self, job: Job, room: int, batch: int) -> Chunk:
        start = job.state.length
        end = min(len(job.tokens), start + room)
        if not self._backend.rewinds and start < len(job.prompt) - 1:
            end = min(end, len(job.prompt) - 1)  # The state that the same prompt can start from.
        draft = []
        if end == len(job.tokens) and self._drafter:
            left = job.sampling.max_tokens - len(job.sampled) - 1
            draft = self._drafter.draft(job.tokens, job.copies, min(_TOKEN_COST * batch, 0.7), left)
        outputs = end - start if job.sampling.prompt_logprobs is not None else int(end == len(job.tokens))
        return Chunk(job.state, job.tokens[start:end] + draft, outputs + len(draft))

    def _read(self, job: Job, chunk: Chunk, logits: torch.Tensor) -> None:
        """Take tokens from the logits for as long as they equal the tokens that the chunk guessed."""
        state, in_prompt = job.state, not job.sampled
        end = state.length
        for position, row in enumerate(logits, end - chunk.outputs + 1):
            if position < len(job.prompt):
                job.scored.append(score(row, job.prompt[position], job.sampling.prompt_logprobs or 0))
                continue
            if self._trails:
                self._trails.note(job.trail_key, job.tokens, state, row)
            self._draw(job, row)
            state.length = position
            if job.finished or position == end or chunk.tokens[position - end] != job.tokens[-1]:
                break
        prompt_read = bool(job.sampled) if self._backend.rewinds else state.length == len(job.prompt) - 1
        if job.finished or (in_prompt and prompt_read):
            self._cache.keep(job.version, job.tokens, state, copy=not job.finished)
        if job.finished:
            with suppress(InvalidStateError):
                job.done.set_result(None)
