"""One episode's line to the policy server.

OpenEnv's own client gives up on a dropped connection, and sends neither a cache salt nor the template's options.
This one also keeps the account of what the episode should not pay for: waiting, and calls that never came back.
"""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import httpx
from openenv.core.harness.capture.sessions import Session
from openenv.core.harness.capture.upstream import (
    UpstreamError,
    UpstreamHTTPError,
    normalize_response,
    prepare_request,
)

from harness_rl.rollout.episode import Cause, Failure
from harness_rl.rollout.settings import EpisodeSettings

logger = logging.getLogger(__name__)

FREE_SIDE_CALLS = 4
"""Calls without tools (a title, a summary) that cost no budget. Unbounded, they would be a way around it."""

OVERFLOW_SIGNS = (
    "maximum context length",
    "context_length_exceeded",
    "maximum model length",
    "max_tokens must be at least 1, got 0",  # vLLM, for a prompt that fills the context exactly
)

_THIS_RUN = uuid.uuid4()
_TRANSIENT = frozenset({408, 409, 425, 429, 500, 502, 503, 504})


class Served(NamedTuple):
    """The policy as the server knows it now."""

    model: str
    version: int = 0

    @property
    def cache_salt(self) -> str:
        """vLLM refuses a salt with the `/` of a model's name. Another run on the same server counts from 0 too."""
        return f"{uuid.uuid5(_THIS_RUN, self.model).hex}-v{self.version}"


@dataclass(frozen=True)
class Reply:
    """What OpenEnv's capture does not keep about one answered call."""

    version: int
    text: str | None
    prompt_tokens: int
    sampled_tokens: int


class EngineLink:
    """Stands where OpenEnv's proxy expects an inference client."""

    def __init__(
        self,
        client: httpx.AsyncClient,
        session: Session,
        settings: EpisodeSettings,
        policy: Callable[[], Served],
        patience: float,
    ) -> None:
        self.session = session
        self.replies: list[Reply] = []
        self.failure: Failure | None = None
        self.context_full = False
        self.first_call_at: float | None = None
        self.before_reply: Callable[[dict[str, Any]], Awaitable[None]] | None = None
        """Given each of the model's messages before the harness is."""
        self._client, self._settings, self._policy, self._patience = client, settings, policy, patience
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
        response, served = await self._post(body)
        if _overflowed(response):
            # The prompt may fit even though the reply's reservation does not; with no cap, a server uses what is left.
            del body["max_tokens"]
            response, served = await self._post(body)
        if _overflowed(response):
            if not self.replies:
                raise self.fail("engine", "the first prompt does not fit the context; raise context_length")
            self.context_full = True
            raise UpstreamHTTPError(400, {"error": {"code": "context_length_exceeded", "message": response.text}})
        if response.status_code == 404 and served.version:
            raise self.fail("stale", f"the server no longer holds {served.model}")
        if response.status_code == 400 and self.replies:
            # The same harness got answers before, so the policy's own output made this request unacceptable.
            raise UpstreamHTTPError(400, response.text)
        if not response.is_success:
            raise self.fail("engine", f"the policy server answered {response.status_code}: {response.text[:300]}")
        try:
            payload = normalize_response(response.json())
            reply = _reply(payload, served.version)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.fail("capture", f"the policy server's reply is not a chat completion: {error!r}") from None
        if self.before_reply:
            await self.before_reply(payload["choices"][0].get("message") or {})
        self.replies.append(reply)
        return payload | {"_openenv_sampling": {key: body.get(key) for key in self.session.sampling}}

    async def _post(self, body: dict[str, Any]) -> tuple[httpx.Response, Served]:
        """Send until the server gives a lasting answer. Patience is counted from the first failure."""
        deadline, delay = None, 0.25
        while True:
            served = self._policy()
            body["model"] = served.model
            if self.session.capture_level == "tokens":
                body["cache_salt"] = served.cache_salt
                body["chat_template_kwargs"] = {"enable_thinking": self._settings.thinking}
            # A harness that cuts its output mid-character sends half of a surrogate pair, which UTF-8 cannot hold.
            content = json.dumps(body, ensure_ascii=False).encode(errors="replace")
            try:
                response = await self._client.post("/chat/completions", content=content)
            except (httpx.RequestError, OSError) as error:
                problem, wait = f"could not be reached ({error!r})", delay
            else:
                if response.status_code not in _TRANSIENT:
                    return response, served
                problem, wait = f"answered {response.status_code}: {response.text[:300]}", _retry_after(response, delay)
            deadline = deadline or time.monotonic() + self._patience
            if time.monotonic() + wait > deadline:
                raise self.fail("engine", f"the policy server {problem}")
            logger.warning("the policy server %s; trying again in %.1f s", problem, wait)
            await asyncio.sleep(wait)
            delay = min(2 * delay, 8.0)

    def fail(self, cause: Cause, detail: str) -> UpstreamError:
        """Lose the episode, and give the error that the proxy passes on."""
        self.failure = self.failure or Failure(cause=cause, detail=detail)
        return UpstreamError(detail)


def _overflowed(response: httpx.Response) -> bool:
    return response.status_code == 400 and any(sign in response.text.lower() for sign in OVERFLOW_SIGNS)


def _retry_after(response: httpx.Response, default: float) -> float:
    value = response.headers.get("retry-after", "")
    try:
        return max(float(value), default)
    except ValueError:
        try:
            return max(parsedate_to_datetime(value).timestamp() - time.time(), default)
        except ValueError:
            return default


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
