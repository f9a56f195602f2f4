"""One episode's line to the policy server.

OpenEnv's own client gives up on a dropped connection, and sends neither a cache salt nor the template's options.
This one also keeps the account of what the episode should not pay for: waiting, and calls that never came back.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from openenv.core.harness.capture.sessions import Session
from openenv.core.harness.capture.upstream import (
    UpstreamError,
    UpstreamHTTPError,
    normalize_response,
    prepare_request,
)

from harness_rl.rollout.episode import Cause, Failure
from harness_rl.rollout.sender import Answer, Send
from harness_rl.rollout.settings import EpisodeSettings

FREE_SIDE_CALLS = 4
"""Calls without tools (a title, a summary) that cost no budget. Unbounded, they would be a way around it."""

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


class EngineLink:
    """Stands where OpenEnv's proxy expects an inference client."""

    def __init__(self, send: Send, session: Session, settings: EpisodeSettings) -> None:
        self.session = session
        self.replies: list[Reply] = []
        self.failure: Failure | None = None
        self.context_full = False
        self.first_call_at: float | None = None
        self.before_reply: Callable[[dict[str, Any]], Awaitable[None]] | None = None
        """Given each of the model's messages before the harness is."""
        self._send, self._settings = send, settings
        self._side_calls = 0
        self._pending: set[asyncio.Task[dict[str, Any]]] = set()
        self._waiting_since = 0.0
        self._waited = 0.0

    @property
    def agent_seconds(self) -> float:
        """Time since the first call that was not spent waiting for the model."""
        if self.first_call_at is None:
            return 0.0
        until = self._waiting_since if self._pending else time.monotonic()
        return until - self.first_call_at - self._waited

    async def completion(self, request: dict[str, Any]) -> dict[str, Any]:
        free = not request.get("tools") and self._side_calls < FREE_SIDE_CALLS
        if free:
            self._side_calls += 1
            self.session.model_calls -= 1
        if not self._pending:
            self._waiting_since = time.monotonic()
        self.first_call_at = self.first_call_at or self._waiting_since
        call = asyncio.create_task(self._complete(request))
        self._pending.add(call)
        try:
            return await call
        except asyncio.CancelledError:
            self.session.model_calls -= not free
            if (handler := asyncio.current_task()) and handler.cancelling():
                raise
            raise UpstreamError("the episode is over") from None
        finally:
            self._pending.remove(call)
            if not self._pending:
                self._waited += time.monotonic() - self._waiting_since

    def close(self) -> None:
        """Hang up, so that the server stops sampling for an episode that has ended."""
        for call in self._pending:
            call.cancel()

    async def _complete(self, request: dict[str, Any]) -> dict[str, Any]:
        body = prepare_request(dict(request), capture_level=self.session.capture_level)
        body.pop("max_completion_tokens", None)
        body |= {"temperature": self._settings.temperature, "top_p": 1.0}
        body["max_tokens"] = self._settings.max_output_tokens
        if self.session.capture_level == "tokens":
            body["chat_template_kwargs"] = {"enable_thinking": self._settings.thinking}
        answer = await self._post(body)
        if _overflowed(answer):
            # The prompt may fit even though the reply's reservation does not; with no cap, a server uses what is left.
            del body["max_tokens"]
            answer = await self._post(body)
        if _overflowed(answer):
            if not self.replies:
                raise self.fail("engine", "the first prompt does not fit the context; raise context_length")
            self.context_full = True
            raise UpstreamHTTPError(400, {"error": {"code": "context_length_exceeded", "message": answer.text}})
        if answer.status == 404 and answer.served.version:
            raise self.fail("stale", f"the server no longer holds {answer.served.model}")
        if answer.status == 400 and self.replies:
            # The same harness got answers before, so the policy's own output made this request unacceptable.
            raise UpstreamHTTPError(400, answer.text)
        if answer.status != 200:
            raise self.fail("engine", f"the policy server answered {answer.status}: {answer.text[:300]}")
        try:
            payload = normalize_response(json.loads(answer.text))
            reply = _reply(payload, answer.served.version)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.fail("capture", f"the policy server's reply is not a chat completion: {error!r}") from None
        if self.before_reply:
            await self.before_reply(payload["choices"][0].get("message") or {})
        self.replies.append(reply)
        return payload | {"_openenv_sampling": {key: body.get(key) for key in self.session.sampling}}

    async def _post(self, body: dict[str, Any]) -> Answer:
        answer = await self._send(body)
        if answer.status is None:
            raise self.fail("engine", f"the policy server {answer.text}")
        return answer

    def fail(self, cause: Cause, detail: str) -> UpstreamError:
        """Lose the episode, and give the error that the proxy passes on."""
        self.failure = self.failure or Failure(cause=cause, detail=detail)
        return UpstreamError(detail)


def _overflowed(answer: Answer) -> bool:
    return answer.status == 400 and any(sign in answer.text.lower() for sign in OVERFLOW_SIGNS)


def _reply(payload: dict[str, Any], version: int) -> Reply:
    choice, usage = payload["choices"][0], payload.get("usage") or {}
    entries = (choice.get("logprobs") or {}).get("content") or []
    text = b"".join(bytes(entry.get("bytes") or []) for entry in entries).decode(errors="replace")
    return Reply(
        version=version,
        text=text if text and not text.startswith("token_id:") else None,
        prompt_tokens=len(payload.get("prompt_token_ids") or []) or usage.get("prompt_tokens") or 0,
        sampled_tokens=len(choice.get("token_ids") or []) or usage.get("completion_tokens") or 0,
    )
