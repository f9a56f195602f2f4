import math
import pickle
import statistics
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_rl.reward import (
    DiscountedEfficiency,
    HyperbolicEfficiency,
    LinearEfficiency,
    correctness_plus_efficiency,
    group_advantages,
    reward_by_name,
)

NAMES = ["correctness", "correctness_plus_efficiency", "discounted", "fineenvs"]


def outcome(grade, calls=4):
    return SimpleNamespace(env_reward=grade, tool_call_count=calls)


@pytest.mark.parametrize(
    ("reward", "grade", "calls", "value"),
    [
        (correctness_plus_efficiency, 1, 0, 1.1),
        (correctness_plus_efficiency, 1, 8, 1.075),
        (correctness_plus_efficiency, 1, 40, 1),
        (correctness_plus_efficiency, 0.5, 16, 0.55),
        (LinearEfficiency(weight=0.5, budget=4), 1, 1, 1.375),
        (HyperbolicEfficiency(), 1, 15, 1.05),
        (HyperbolicEfficiency(), 0.5, 5, 0.5375),
        (HyperbolicEfficiency(), 1, 0, 1),
        (DiscountedEfficiency(), 1, 2, 2),
        (DiscountedEfficiency(), 1, 5, 0.25),
        (DiscountedEfficiency(discount=0.9, par=0), 0.5, 2, 0.405),
        (DiscountedEfficiency(discount=1), 1, 40, 1),
    ],
)
def test_formulas(reward, grade, calls, value):
    assert reward(outcome(grade, calls)) == pytest.approx(value)


@pytest.mark.parametrize("name", NAMES)
def test_failure_earns_no_bonus_and_no_grade_is_not_zero(name):
    reward = pickle.loads(pickle.dumps(reward_by_name(name)))
    assert [reward(outcome(grade)) for grade in (0, -1, None, math.nan)] == [0, -1, None, None]


def test_only_a_discount_turns_against_a_detour_in_a_group_with_a_wrong_episode():
    group = [outcome(1, 3), outcome(1, 4), outcome(1, 4), outcome(1, 3), outcome(0, 2)]
    added, discounted = (
        group_advantages(map(reward, group)) for reward in (LinearEfficiency(2, 6), DiscountedEfficiency())
    )
    assert added[1] > 0 > discounted[1] > discounted[-1]


@pytest.fixture
def own_rewards(tmp_path, monkeypatch):
    (tmp_path / "own_rewards.py").write_text(
        "def score(e, times=1): return e.env_reward * times\ndef two(a, b): ...\nx = 1"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_rewards", None)


def test_options_reach_built_in_and_own_rewards(own_rewards):
    assert reward_by_name("fineenvs", weight=0.2) == HyperbolicEfficiency(weight=0.2)
    assert pickle.loads(pickle.dumps(reward_by_name("own_rewards:score", times=3)))(outcome(1)) == 3


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("corectness", {}, 'did you mean "correctness"'),
        ("fineenvs", {"budget": 3}, "options are: weight, scale"),
        ("correctness", {"weight": 1}, "options are: none"),
        ("correctness_plus_efficiency", {"budget": 0}, "budget must be a number above 0"),
        ("fineenvs", {"weight": "0.1"}, "weight must be a number"),
        ("discounted", {"discount": 2}, "1 or less"),
        ("discounted", {"discount": 0}, "above 0"),
        ("discounted", {"par": 5000}, "lower par"),
        ("no_such_module:f", {}, "importing no_such_module failed"),
        ("own_rewards.py:score", {}, "not module:function"),
        ("own_rewards:scor", {}, 'defines no "scor"'),
        ("own_rewards:x", {}, "not a function"),
        ("own_rewards:two", {}, "takes one episode"),
    ],
)
def test_a_mistake_is_named(own_rewards, name, options, said):
    with pytest.raises(ValueError, match=said):
        reward_by_name(name, **options)


def test_advantages_are_centred_and_not_scaled():
    assert group_advantages([1, None, 0, math.nan]) == [0.5, 0, -0.5, 0]
    assert group_advantages([1.1, 1.097]) == pytest.approx([0.0015, -0.0015])
    assert group_advantages([1.1, 1.097], scale=True) == pytest.approx([0.7071, -0.7071], abs=1e-4)


def test_scaling_by_the_mean_evens_out_tasks_and_leaves_a_bonus_small():
    assert group_advantages([1, 0, 0, 0], scale="mean") == [3, -1, -1, -1]
    assert group_advantages([1, 1, 1, 0], scale="mean") == pytest.approx([1 / 3, 1 / 3, 1 / 3, -1])
    assert group_advantages([1.1, 1.097], scale="mean") == pytest.approx([0.0014, -0.0014], abs=1e-4)
    assert group_advantages([-1, 1], scale="mean") == [-1, 1]
    assert group_advantages([0, 0], scale="mean") == [0, 0]


@pytest.mark.parametrize("rewards", [[], [None, None], [1.0], [0.1] * 7, [None, 1.1]])
def test_a_group_without_contrast_is_exactly_zero(rewards):
    assert group_advantages(rewards) == group_advantages(rewards, scale=True) == [0] * len(rewards)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(-50, 50), min_size=2, unique=True), st.integers(-5, 5))
def test_advantages_sum_to_zero_and_ignore_a_shift(rewards, shift):
    advantages = group_advantages(rewards)
    assert sum(advantages) == pytest.approx(0, abs=1e-9)
    assert group_advantages([None, *(each + shift for each in rewards)]) == pytest.approx([0, *advantages])
    assert statistics.stdev(group_advantages(rewards, scale=True)) == pytest.approx(1)
