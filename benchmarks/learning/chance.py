"""The reward of `analyst.py`'s control, which says nothing about the episode."""

import random


def reward(episode, **_):
    return random.Random(episode.id).random()
