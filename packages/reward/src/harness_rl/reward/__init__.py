"""Rewards, group advantages and a short-answer grader for agent RL."""

from harness_rl.reward.advantages import group_advantages
from harness_rl.reward.answers import grade_answer
from harness_rl.reward.names import function_by_name, reward_by_name
from harness_rl.reward.rewards import (
    DiscountedEfficiency,
    HyperbolicEfficiency,
    LinearEfficiency,
    Outcome,
    RewardFunction,
    correctness,
    correctness_plus_efficiency,
    total_and_parts,
)

__all__ = [
    "DiscountedEfficiency",
    "HyperbolicEfficiency",
    "LinearEfficiency",
    "Outcome",
    "RewardFunction",
    "correctness",
    "correctness_plus_efficiency",
    "function_by_name",
    "grade_answer",
    "group_advantages",
    "reward_by_name",
    "total_and_parts",
]
