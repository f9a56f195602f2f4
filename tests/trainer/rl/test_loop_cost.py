import random

import pytest

from harness_rl.trainer.looping import charge_for_looping
from harness_rl.trainer.rl.groups import Group
from support.doctor import exchanges
from support.groups import made_up_episode, recipe_with


def played(commands, reward, cost):
    episode = made_up_episode(random.Random(0), "task", [1], reward)
    episode.transcript = exchanges(commands)
    charge_for_looping(episode, cost)
    return episode


def test_a_loop_is_charged_right_or_wrong_and_giving_up_gains_nothing():
    rewards = [played(commands, grade, 0.25).reward for grade in (1, 0) for commands in ("", "abcd", "aaaa")]
    assert rewards == [1, 1, 0.75, 0, 0, -0.25]


def test_the_charge_is_a_part_of_the_reward():
    assert played("aaa", 1, 0.25).reward_parts == {"task": 1, "looping": -0.25}
    assert played("aaa", 1, 0).reward_parts == {}
    own = played("aaa", 1, 0)
    own.reward_parts = {"right": 1.5, "looping": -0.5}
    charge_for_looping(own, 0.25)
    assert (own.reward, own.reward_parts) == (0.75, {"right": 1.5, "looping": -0.75})
    own.reward = None
    charge_for_looping(own, 0.25)
    assert own.reward is None


@pytest.mark.parametrize(
    ("cost", "first", "trained"),
    [
        (0, 1, [0.75]),
        (0, 0, []),
        (0.4, 1, [0.85, -0.55]),
        (0.4, 0, [0.1, 0.1, 0.1, -0.3]),
    ],
)
def test_better_keeps_a_charged_episode_to_push_against(cost, first, trained):
    episodes = [played("a", first, cost), played("a", 0, cost), played("abcd", 0, cost), played("aaaa", 0, cost)]
    for number, episode in enumerate(episodes):
        episode.id = str(number)
    group = Group(None, episodes=episodes)
    group.judge(recipe_with(train_on="better", loop_cost=cost))
    assert list({sample.episode: sample.advantage for sample in group.samples}.values()) == pytest.approx(trained)
