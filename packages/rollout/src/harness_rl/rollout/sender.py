"""Requests to the policy server, under the policy's name of the moment, and sent again while the server is away."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import httpx

logger = logging.getLogger(__name__)

CONNECTIONS = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2)
"""For every request, httpx walks all of its connections once for each idle one, so few may be left idle."""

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


class Answer(NamedTuple):
    status: int | None
    """None when patience ran out, and then `text` says what the server did."""
    text: str
    served: Served


Send = Callable[[dict[str, Any]], Awaitable[Answer]]


async def send_chat(
    client: httpx.AsyncClient, policy: Callable[[], Served], patience: float, salted: bool, body: dict[str, Any]
) -> Answer:
    """Send until the server gives a lasting answer. Patience is counted from the first failure."""
    deadline, delay = None, 0.25
    while True:
        served = policy()
        named = body | {"model": served.model} | ({"cache_salt": served.cache_salt} if salted else {})
        # A harness that cuts its output mid-character sends half of a surrogate pair, which UTF-8 cannot hold.
        content = json.dumps(named, ensure_ascii=False).encode(errors="replace")
        try:
            response = await client.post("/chat/completions", content=content)
        except (httpx.RequestError, OSError) as error:
            problem, wait = f"could not be reached ({error!r})", delay
        else:
            if response.status_code not in _TRANSIENT:
                return Answer(response.status_code, response.text, served)
            problem, wait = f"answered {response.status_code}: {response.text[:300]}", _retry_after(response, delay)
        deadline = deadline or time.monotonic() + patience
        if time.monotonic() + wait > deadline:
            return Answer(None, problem, served)
        logger.warning("the policy server %s; trying again in %.1f s", problem, wait)
        await asyncio.sleep(wait)
        delay = min(2 * delay, 8.0)


def _retry_after(response: httpx.Response, default: float) -> float:
    value = response.headers.get("retry-after", "")
    try:
        return max(float(value), default)
    except ValueError:
        try:
            return max(parsedate_to_datetime(value).timestamp() - time.time(), default)
        except ValueError:
            return default
