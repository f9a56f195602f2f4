"""The servers that an evaluation samples from. Policies with one base model take turns on one server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING
from uuid import uuid4

from harness_rl.common.errors import HarnessRLError, InputError
from harness_rl.common.terminal import say
from harness_rl.evaluator.running.policies import Policy
from harness_rl.evaluator.running.remote import Remote

__all__ = ["Endpoint", "Servers"]

if TYPE_CHECKING:
    from harness_rl.rollout.serving import PolicyServer

_RESTARTS = 3


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    key: str | None = field(default=None, repr=False)
    gives_tokens: bool = True
    revive: Callable[[], None] = lambda: None
    """Start the server again if it has died."""
    restarting: Event = field(default_factory=Event)
    """Set until the restarted server has the adapter again. It answers before that, with a refusal."""


class Servers(ExitStack):
    """At most one server runs at a time. It is given room for the widest adapter among `policies`."""

    def __init__(self, policies: Sequence[Policy], remote: Remote | None, url: str | None) -> None:
        super().__init__()
        self._policies, self._remote, self._url = policies, remote, url
        self._server: PolicyServer | None = None

    @contextmanager
    def serve(self, policy: Policy, log: Path) -> Iterator[Endpoint]:
        """`log` is used if a server has to be started."""
        if policy.settings is None:
            assert self._remote is not None
            self._remote.check(policy.name)
            yield Endpoint(self._remote.url, policy.name, self._remote.key, gives_tokens=False)
            return

        server = self._server_for(policy, log)
        if server.owned and policy.step is None:
            # With the wrong parser a model would score 0, and seem to deserve it. A run has shown its own to work.
            try:
                server.check_tool_call()
            except InputError as error:
                raise InputError(f"{policy.name}: {error} Settings are given as --set key=value.") from None
        # An adapter is served as itself: merging it into 16-bit weights would round away part of what was learned.
        # The server caches prompts by the adapter's name, and another evaluation may be serving the same weights.
        name = f"evaluated-{uuid4().hex[:16]}" if policy.adapter else server.model
        if policy.adapter:
            server.load_adapter(name, policy.adapter)
        restarting = Event()
        yield Endpoint(server.url, name, revive=partial(_revive, server, count(1), restarting), restarting=restarting)
        if policy.adapter:
            try:
                server.unload_adapter(name)
            except HarnessRLError:
                self._server = None  # It died after its last episode, so the next policy gets a new one.

    def _server_for(self, policy: Policy, log: Path) -> "PolicyServer":
        from harness_rl.rollout.serving import PolicyServer

        assert policy.settings is not None
        if self._server and self._server.policy == policy.settings and self._server.alive():
            return self._server
        self.close()
        ranks = [each.rank for each in self._policies if each.adapter and each.settings == policy.settings]
        rank, slots = max(ranks, default=policy.rank), 1 if ranks else 0
        self._server = PolicyServer(policy.settings, log=log, lora_rank=rank, max_adapters=slots, url=self._url)
        return self.enter_context(self._server)


def _revive(server: "PolicyServer", deaths: Iterator[int], restarting: Event) -> None:
    # Asked twice, because a busy machine can make one health check time out.
    if not server.owned or server.alive() or server.alive():
        return
    if next(deaths) > _RESTARTS:
        raise HarnessRLError(f"the policy server keeps dying; see {server.log}. The episodes played so far are kept")
    say(f"The policy server died (see {server.log}); starting it again.")
    restarting.set()
    server.restart()
    restarting.clear()
