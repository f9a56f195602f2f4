"""One episode's client of the policy server, which the capture proxy calls in place of OpenEnv's own.

It keeps the episode's budget and clock, and decides whose fault a refused call is.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import takewhile

from openenv.core.harness.capture import UpstreamError

from harness_rl.rollout.capture.history import Conversation, Exchange, History
from harness_rl.rollout.capture.openenv_internals import normalize_response, refusal, stop
from harness_rl.rollout.capture.prompts import PromptBuilder
from harness_rl.rollout.capture.requests import Json, accepted, for_server, storable
from harness_rl.rollout.capture.sender import TRANSIENT, Answer, Request, Send
from harness_rl.rollout.capture.tool_output import capped, cut, text_of
from harness_rl.rollout.episode import Cause, Ending, Failure
from harness_rl.rollout.settings import EpisodeSettings

FREE_SIDE_CALLS = 4
"""Calls without tools (a title, a summary) that cost no budget. Unbounded, they would be a way around it."""

_UNREAD_BYTES = 8000

BAD_REQUEST = (400, 413, 422)
OVERFLOW_SIGNS = (
    "maximum context length",
    "context_length_exceeded",
    "maximum model length",
    "max_tokens must be at least 1, got 0",  # vLLM, for a prompt that fills the context exactly
)


@dataclass(frozen=True)
class Reply:
    """What OpenEnv's capture does not keep about one answered call."""

    version: int
    text: str | None
    prompt_tokens: int
    sampled_tokens: int
    side_call: bool
    cut_off: bool
    routed_experts: str | None = None


class EngineLink:
    """`prompts` is None for a server that returns no token ids. With `side_calls`, a call without tools is one."""

    def __init__(
        self, key: str, send: Send, settings: EpisodeSettings, prompts: PromptBuilder | None, side_calls: bool
    ) -> None:
        self.key, self.tokens = key, prompts is not None
        self.replies: list[Reply] = []
        self.failure: Failure | None = None
        self.limit: Ending | None = None
        """The budget or the context, once that has run out."""
        self.unread: list[Json] = []
        """What followed the last reply in the call that met `limit`."""
        self.stops = 0
        """Calls that were told to stop because of `limit`."""
        self.rejection: str | None = None
        """Why a call was refused, unless another was answered since."""
        self.crash: str | None = None
        """The harness's last words, if it ended with an error."""
        self.first_call_at: float | None = None
        self.while_sampling: Callable[[], AbstractContextManager[None]] = nullcontext
        """Entered for as long as the harness only waits for the model."""
        self.before_reply: Callable[[Json], Awaitable[None]] | None = None
        """Given each of the model's messages before the harness is."""
        self.in_side_call = False
        self.calls_in_text = 0
        """For a harness in this process that offers no tools: whether its next call is a chore, and its tool calls."""
        self._send, self._settings = send, settings
        self._history, self._prompts = History(), prompts
        self._has_side_calls, self._free_calls, self._paid_calls = side_calls, 0, 0
        self._first_body: Json | None = None
        self._pending: set[asyncio.Task[tuple[Json, Reply]]] = set()
        self._waiting_since = 0.0
        self._waited = 0.0

    @property
    def agent_seconds(self) -> float:
        """Time since the first call that was not spent waiting for the model."""
        if self.first_call_at is None:
            return 0.0
        until = self._waiting_since if self._pending else time.monotonic()
        return until - self.first_call_at - self._waited

    async def completion(self, request: Json) -> Json:
        try:
            return await self._answer(request)
        except UpstreamError:
            if self.limit and self.stops == 1 and not self.unread:
                self.unread = _after_last_reply(request, self._settings.max_tool_output_bytes)
            raise

    async def _answer(self, request: Json) -> Json:
        if self._paid_calls >= self._settings.max_model_calls:
            raise self._stop("budget")
        side_call = self.in_side_call or (self._has_side_calls and not request.get("tools"))
        free = side_call and self._free_calls < FREE_SIDE_CALLS
        self._free_calls += free
        self._paid_calls += not free
        if not self._pending:
            self._waiting_since = time.monotonic()
        self.first_call_at = self.first_call_at or self._waiting_since
        call = asyncio.create_task(self._complete(request, side_call))
        self._pending.add(call)
        try:
            payload, reply = await call
        except asyncio.CancelledError:
            self._paid_calls -= not free
            if (handler := asyncio.current_task()) and handler.cancelling():
                raise
            raise UpstreamError("the episode is over") from None
        finally:
            self._pending.remove(call)
            if not self._pending:
                self._waited += time.monotonic() - self._waiting_since
        # Not sooner: if the harness hangs up during the call, OpenEnv records no reply, and neither must we.
        self.replies.append(reply)
        self.rejection = None
        return payload

    def close(self) -> None:
        """Hang up, so that the server stops sampling for an episode that has ended."""
        for call in self._pending:
            call.cancel()

    def fail(self, cause: Cause, detail: str) -> UpstreamError:
        """Lose the episode, and give the error that the proxy passes on."""
        self.failure = self.failure or Failure(cause=cause, detail=storable(detail))
        return UpstreamError(detail)

    def reject(self, detail: str) -> UpstreamError:
        """Note that a call was refused for what it held, and give the error that the proxy passes on."""
        self.rejection = self.rejection or storable(detail[:600])
        return refusal(storable(detail))

    def _stop(self, limit: Ending) -> UpstreamError:
        self.limit, self.stops = self.limit or limit, self.stops + 1
        return stop()

    async def _complete(self, request: Json, side_call: bool) -> tuple[Json, Reply]:
        conversation = self._accept(request)
        body = for_server(request, self._settings, self.tokens)
        prompt_ids = await self._prompts.extend(conversation, self._tokenize) if self._prompts else None
        if prompt_ids:
            # The one way to give vLLM's chat route a prompt as ids. It still parses the reply's tool calls.
            body["kv_transfer_params"] = {"prompt_token_ids": prompt_ids}
            if (before := conversation.after) and self.replies and self.replies[-1].routed_experts:
                body["routed_experts_prompt_start"] = len(before.prompt_ids) + len(before.sampled_ids) - 1
        with self.while_sampling():
            answer = await self._sample(body)
        try:
            payload = normalize_response(json.loads(answer.text))
            choice = payload["choices"][0]
            choice["message"] = message = storable(choice.get("message") or {})
            reply = _reply(payload, answer.served.version, side_call)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.fail("capture", f"the policy server's reply is not a chat completion: {error!r}") from None
        if self.before_reply:
            await self.before_reply(message)
        if prompt_ids and payload.get("prompt_token_ids") == prompt_ids:
            payload["prompt_token_ids"] = prompt_ids  # whose numbers the earlier turns hold already
        ids = payload.get("prompt_token_ids") or [], choice.get("token_ids") or []
        self._history.add(Exchange(conversation, message, *ids))
        self._first_body = self._first_body or body
        return payload, reply

    def _accept(self, request: Json) -> Conversation:
        """Change `request` in place, since OpenEnv records it, so that the transcript is what the model saw."""
        try:
            kept = accepted(request, self.tokens)
            messages = [capped(message, self._settings.max_tool_output_bytes) for message in kept["messages"]]
            conversation = self._history.place(messages, kept.get("tools"))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self.reject(f"the capture proxy cannot use this request: {error}") from None
        request.clear()
        request.update(kept, messages=conversation.messages)
        return conversation

    async def _sample(self, body: Json) -> Answer:
        answer = await self._send(Request(body))
        if _overflowed(answer):
            # The prompt may fit even though the reply's reservation does not; with no cap, a server uses what is left.
            answer = await self._send(Request({key: value for key, value in body.items() if key != "max_tokens"}))
        if answer.status != 200:
            raise await self._blame(answer)
        return answer

    async def _tokenize(self, body: Json) -> Answer:
        answer = await self._send(Request(body, samples=False))
        if answer.status is None or answer.status in TRANSIENT:
            raise await self._blame(answer)
        return answer

    async def _blame(self, answer: Answer) -> UpstreamError:
        """Only a fault that the policy cannot have caused earns the episode another try."""
        if _overflowed(answer) and self.replies:
            return self._stop("context_full")
        if _overflowed(answer):
            return self.fail("engine", "the first prompt does not fit the context; raise context_length")
        if answer.status == 404 and answer.served.version:
            return self.fail("stale", f"the server no longer holds {answer.served.model}")
        if answer.status in BAD_REQUEST and await self._server_is_sound():
            return self.reject(f"the policy server {answer.problem}")
        if "surrogates not allowed" in answer.text:  # vLLM cannot send a tool call whose escapes spell one
            return self.fail("unattributed", f"the policy server {answer.problem}")
        if answer.status == 500 and await self._server_is_sound():
            return self.fail("unattributed", f"for one call only, the policy server {answer.problem}")
        return self.fail("engine", f"the policy server {answer.problem}")

    async def _server_is_sound(self) -> bool:
        """Whether it still answers the episode's first call, on which the policy had no influence."""
        if self._first_body is None:
            return False
        return (await self._send(Request(self._first_body | {"max_tokens": 16}, patient=False))).status == 200


def _after_last_reply(request: Json, most_bytes: int | None) -> list[Json]:
    """Cut as the model would have seen them, and in any case to a size that a record can keep."""
    try:
        latest = list(takewhile(lambda message: message["role"] != "assistant", reversed(request["messages"])))
        size = min(most_bytes or _UNREAD_BYTES, _UNREAD_BYTES)
        kept = [{"role": str(each["role"])[:20], "content": cut(text_of(each), size)} for each in latest[:16]]
        return storable(kept[::-1])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def _overflowed(answer: Answer) -> bool:
    return answer.status == 400 and any(sign in answer.text.lower() for sign in OVERFLOW_SIGNS)


def _reply(payload: Json, version: int, side_call: bool) -> Reply:
    choice, usage = payload["choices"][0], payload.get("usage") or {}
    entries = (choice.get("logprobs") or {}).get("content") or []
    text = b"".join(bytes(entry.get("bytes") or []) for entry in entries).decode(errors="replace")
    return Reply(
        version=version,
        text=text if text and not text.startswith("token_id:") else None,
        prompt_tokens=len(payload.get("prompt_token_ids") or []) or usage.get("prompt_tokens") or 0,
        sampled_tokens=len(choice.get("token_ids") or []) or usage.get("completion_tokens") or 0,
        side_call=side_call,
        cut_off=choice.get("finish_reason") == "length",
        routed_experts=choice.pop("routed_experts", None),  # which the harness has no use for
    )
