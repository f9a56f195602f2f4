"""What the proxy saw, as the parts of an episode.

Masks and counts come from the capture alone. The harness's own log lies in the sandbox, where the agent can edit it.
"""

import re
from typing import Any

from openenv.core.harness.capture import TurnNode

from harness_rl.rollout.capture.link import EngineLink, Reply
from harness_rl.rollout.capture.openenv_internals import Capture
from harness_rl.rollout.capture.requests import storable
from harness_rl.rollout.capture.tool_output import text_of
from harness_rl.rollout.episode import Ending, Turn

# Llama writes a call as bare JSON, with or without its tag.
_CALL_MARKUP = re.compile(
    r'<[|/]?tool_call|<function=|<\|python_tag\|>|\[TOOL_CALLS]|\{\s*"name":\s*"\w+",\s*"(parameters|arguments)"'
)


class CorruptCaptureError(Exception):
    """The tokens or log-probabilities of a turn cannot be trusted."""


def read_capture(link: EngineLink, capture: Capture, may_end_with_a_call: bool) -> dict[str, Any]:
    """The fields of an `Episode` that the capture decides."""
    nodes, faults = capture.turns(), capture.faults()
    if faults or len(nodes) != len(link.replies):
        raise CorruptCaptureError(faults[0] if faults else f"{len(nodes)} of {len(link.replies)} replies were captured")
    calls = list(zip(nodes, link.replies, strict=True))
    acting = [node for node, reply in calls if not reply.side_call]
    # Sub-agents are offered other tools than the agent that was given the task.
    last = next((node for node in reversed(acting) if node.request_tools == acting[0].request_tools), None)
    native_calls = sum(len(node.response_message.get("tool_calls") or []) for node in nodes)
    ending, detail = _ending(link, last, may_end_with_a_call)
    return {
        "turns": [_turn(node, reply) for node, reply in calls] if link.tokens else [],
        "transcript": [*last.request_messages, last.response_message] if last else [],
        "unread": link.unread,
        "ending": ending,
        "ending_detail": storable(detail),
        "model_calls": len(acting),
        "tool_call_count": native_calls + link.calls_in_text,
        "prompt_tokens": sum(reply.prompt_tokens for reply in link.replies),
        "sampled_tokens": sum(reply.sampled_tokens for reply in link.replies),
    }


def _turn(node: TurnNode, reply: Reply) -> Turn:
    if not node.sampled_ids or len(node.sampled_logprobs or []) != len(node.sampled_ids):
        raise CorruptCaptureError(f"turn {node.index} lacks a log-probability for each sampled token")
    return Turn(
        prompt_ids=node.prompt_ids,
        sampled_ids=node.sampled_ids,
        logprobs=node.sampled_logprobs,
        loss_mask=[int(not reply.side_call)] * len(node.sampled_ids),
        policy_version=reply.version,
        finish_reason=node.finish_reason,
        text=reply.text,
        message=storable(node.response_message),
        routed_experts=reply.routed_experts,
    )


def _ending(link: EngineLink, last: TurnNode | None, may_end_with_a_call: bool) -> tuple[Ending, str | None]:
    """The first cause is named. A harness often exits with an error after any of those above its own crash."""
    message = last.response_message if last else {}
    if link.limit:
        return link.limit, None
    if link.rejection:
        return "rejected", link.rejection
    if last and last.finish_reason == "length":
        return "cut_off", None
    if not message.get("tool_calls") and _CALL_MARKUP.search(text_of(message)):
        return "unparsed_call", None
    if link.crash:
        return "harness_crashed", link.crash
    if message.get("tool_calls") and not may_end_with_a_call:
        return "harness_crashed", "the harness ended without giving the model the result of its last call"
    return "finished", None
