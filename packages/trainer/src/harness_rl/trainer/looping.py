"""Whether an agent went round in a circle, and what that costs it."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness_rl.rollout import Episode


def is_looping(transcript: Sequence[Mapping[str, Any]]) -> bool:
    """Two turns in a row each did what an earlier one had done, and were told the same.

    Running the tests again after each edit is no loop, and neither is polling something whose answer changes.
    """
    seen: dict[str, set[str | None]] = {}
    repeats = []
    for action, result in _exchanges(transcript):
        repeats.append(action in seen and (result is None or result in seen[action]))
        seen.setdefault(action, set()).add(result)
    return any(map(all, itertools.pairwise(repeats)))


def charge_for_looping(episode: Episode, cost: float) -> None:
    """Trying something new is free, so unlike a cost on every call this gives no reason to stop early."""
    if cost and episode.reward is not None:
        charge = cost * is_looping(episode.transcript)
        parts = episode.reward_parts or {"task": episode.reward}
        episode.reward_parts = parts | {"looping": parts.get("looping", 0.0) - charge}
        episode.reward -= charge


def _exchanges(transcript: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str | None]]:
    """Each reply's calls, or its text if it has none, and what came back. The last may have had no answer."""
    replies = [index for index, message in enumerate(transcript) if message.get("role") == "assistant"]
    for start, end in itertools.pairwise([*replies, len(transcript)]):
        reply, results = transcript[start], [message.get("content") for message in transcript[start + 1 : end]]
        calls = [call.get("function") for call in reply.get("tool_calls") or []]
        yield json.dumps(calls or reply.get("content"), sort_keys=True), json.dumps(results) if results else None
