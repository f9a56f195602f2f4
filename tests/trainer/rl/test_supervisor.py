import itertools
import signal
import time
from unittest.mock import Mock

import pytest

from harness_rl.common.errors import HarnessRLError
from harness_rl.rollout import PolicySettings
from harness_rl.rollout.serving import PolicyServer
from harness_rl.trainer.rl import supervisor
from harness_rl.trainer.rl.metrics import Status
from support.groups import recipe_with
from support.models import tiny_llama
from support.serving import chat, post


def supervise(server, logs, status=None, **values):
    return supervisor.Supervisor(recipe_with(**values), logs, server, Mock(metrics=Mock(status=status or Status())))


@pytest.mark.slow
def test_a_server_that_is_healthy_and_samples_nothing_is_restarted(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_QUIET_SECONDS", 0)
    resend, policy = Mock(), PolicySettings(model=str(tiny_llama(tmp_path / "model")), engine="cpu")
    with PolicyServer(policy, tmp_path / "server.log") as server:
        watching = supervise(server, tmp_path, status := Status())
        assert not watching.revive_server(resend)
        post(server, "/pause?mode=keep").raise_for_status()
        assert server.alive()

        monkeypatch.setattr(supervisor, "_TOKEN_SECONDS", 0.5)
        status.episodes = 1
        assert not watching.revive_server(resend)  # a graded episode is proof enough
        status.episodes, status.failed = 2, 1
        assert watching.revive_server(resend)
        assert (resend.call_count, chat(server).status_code) == (1, 200)


def test_a_server_that_keeps_dying_ends_the_run_unless_steps_are_taken_between(tmp_path):
    watching = supervise(Mock(alive=lambda: False), tmp_path)
    for _ in range(2):
        watching.progressed()
        assert [watching.revive_server(Mock()) for _ in range(3)] == [True] * 3
    with pytest.raises(HarnessRLError, match="keeps dying"):
        watching.revive_server(Mock())


def test_a_night_of_sleep_is_neither_a_stall_nor_the_end_of_the_minutes(tmp_path, monkeypatch):
    clock = itertools.count(step=8 * 3600)
    monkeypatch.setattr(supervisor, "time", Mock(monotonic=Mock(side_effect=clock)))
    with supervise(Mock(), tmp_path, minutes=5, stall_minutes=5) as watching:
        while supervisor.time.monotonic.call_count < 3:
            time.sleep(0.05)
        watching.check(Mock())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_between_steps_without_restarting_a_server_that_it_killed(tmp_path, number):
    server = Mock(alive=lambda: False)
    with supervise(server, tmp_path) as watching:
        signal.raise_signal(number)
        for between_steps in (watching.check, watching.revive_server):
            with pytest.raises(supervisor.StoppedError, match=number.name) as stop:
                between_steps(Mock())
        assert (stop.value.exit_code, server.restart.called) == (128 + number, False)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(number)
