"""The reward of `analyst.py`'s control, which says nothing about the episode."""

import random


def reward(episode):
    return random.Random(episode.id).random()
