"""The logits behind recent replies. A group's replies agree for most of their length, which is computed only once.

Each reply still draws its own tokens, so following a trail never changes what is sampled.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch

from harness_rl.rollout.serving.cpu.backend import Backend, State


@dataclass(eq=False)
class Trail:
    """`tokens` and `state` are one request's own. They only grow, so what they held at any position stays true."""

    tokens: list[int]
    state: State
    size: int
    logits: dict[int, torch.Tensor] = field(default_factory=dict)
    """By how many tokens came before."""


class Trails:
    """Holds at most `capacity` bytes. A key stands for one prompt under one policy version."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self._backend, self._capacity, self._size = backend, capacity, 0
        self._by_key: dict[Hashable, list[Trail]] = {}  # The most recently used comes last.

    def clear(self) -> None:
        self._by_key, self._size = {}, 0

    def find(self, key: Hashable, tokens: Sequence[int]) -> Trail | None:
        """A trail that has the logits for what follows `tokens`."""
        length = len(tokens)
        trails = self._by_key.get(key, ())
        return next((trail for trail in trails if length in trail.logits and trail.tokens[:length] == tokens), None)

    def note(self, key: Hashable, tokens: list[int], state: State, logits: torch.Tensor) -> None:
        trails = self._by_key[key] = self._by_key.pop(key, [])
        trail = next((trail for trail in trails if trail.state is state), None)
        if trail is None:
            trails.append(trail := Trail(tokens, state, self._backend.size(state)))
            self._size += trail.size
        trail.logits[len(tokens)] = logits.clone()  # A view would keep the whole pass's logits.
        trail.size += logits.nbytes
        self._size += logits.nbytes
        while self._size > self._capacity:
            self._size -= sum(old.size for old in self._by_key.pop(next(iter(self._by_key))))
