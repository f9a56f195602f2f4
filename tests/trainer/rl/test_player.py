"""The player and the real scheduler and supervisor, around a runner whose episodes end when the test says."""

import asyncio
import random
import sys
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from harness_rl.common.errors import HarnessRLError
from harness_rl.trainer.rl import player
from harness_rl.trainer.rl.supervisor import Supervisor
from support.doctor import exchanges
from support.groups import made_up_episode, recipe_with, scheduler_for, tasks_named


class Runner:
    def __init__(self):
        self.started, self.served, self.go = 0, [], threading.Event()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_): ...

    async def run(self, task, policy, harness):
        self.started += 1
        while not self.go.is_set():
            await asyncio.sleep(0.005)
        self.served.append(served := await policy())
        return made_up_episode(random.Random(0), task.name, [served[1]], random.random())


def parts(tmp_path, server=None, **values):
    recipe, runner = recipe_with(group_size=4, groups_per_step=1, **values), Runner()
    scheduler = scheduler_for(recipe)
    scheduler.publish("policy", 1)
    supervisor = Supervisor(recipe, tmp_path, server, scheduler)
    return player.Player(recipe, runner, scheduler, supervisor), runner, supervisor


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_as_many_are_in_flight_as_were_asked_for_however_small_the_step(tmp_path):
    playing, runner, supervisor = parts(tmp_path, in_flight=50, max_staleness=1)
    with playing:
        wait_for(lambda: runner.started >= 50)
        time.sleep(0.1)
        assert (runner.started, supervisor.status_line()) == (50, "episodes 0  in flight 50")
        runner.go.set()
        wait_for(lambda: "in flight 0  (ahead of the trainer)" in supervisor.status_line())


def test_episodes_played_aside_go_first_and_never_reach_the_scheduler(tmp_path):
    playing, runner, supervisor = parts(tmp_path, in_flight=3)
    ended = playing.play_aside(tasks_named("abcde"))
    with playing:
        wait_for(lambda: runner.started == 3)
        assert supervisor.status_line() == "episodes 0  in flight 0"
        runner.go.set()
        assert sorted(ended.get(timeout=60).task for _ in range(5)) == list("abcde")
        wait_for(lambda: "in flight 0  (ahead of the trainer)" in supervisor.status_line())
    assert f"episodes {runner.started - 5} " in supervisor.status_line() and ended.empty()


def test_each_episode_keeps_its_own_adapter(tmp_path):
    playing, _, _ = parts(tmp_path)
    earlier, later = playing._policy(), playing._policy()
    assert asyncio.run(earlier()) == ("policy", 1)
    playing._scheduler.publish("policy-v2", 2)
    assert [asyncio.run(ask()) for ask in (later, earlier)] == [("policy-v2", 2), ("policy", 1)]


def test_a_restarted_server_is_asked_nothing_until_it_has_the_weights(tmp_path):
    playing, runner, supervisor = parts(tmp_path, Mock(alive=lambda: False), in_flight=4)

    def resend():
        runner.go.set()
        time.sleep(0.2)
        assert runner.served == []

    with playing:
        wait_for(lambda: runner.started == 4)
        assert supervisor.revive_server(resend)
        wait_for(lambda: len(runner.served) >= 4)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda episode: threading.Event().wait(30), r"has not returned in 2 s on task \d"),
        (lambda episode: {"right": 1, "style": float("nan")}, "must give a finite number"),
        (lambda episode: sys.exit(3), "SystemExit"),
    ],
)
def test_a_reward_that_hangs_or_fails_is_named(tmp_path, monkeypatch, reward, message):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(reward=reward))
    monkeypatch.setattr(player, "_SLOW_REWARD_SECONDS", 1)
    monkeypatch.setattr(player, "_REWARD_SECONDS", 2)
    playing, runner, supervisor = parts(tmp_path, in_flight=1, reward="mine:reward")
    runner.go.set()
    with playing:
        wait_for(lambda: supervisor.stopping)
    assert ("waiting for the reward function mine:reward" in supervisor.status_line()) == ("returned" in message)
    with pytest.raises(HarnessRLError, match=message):
        supervisor.check(Mock())


def test_the_recipes_cost_of_a_loop_reaches_the_reward(tmp_path):
    playing, _, _ = parts(tmp_path, reward="correctness", loop_cost=0.25)
    episode = made_up_episode(random.Random(0), "task", [1], 1)
    episode.transcript = exchanges("aaa")
    asyncio.run(playing._score(episode))
    assert episode.reward == 0.75
