"""The reward of `throughput.py --break-ties`."""

import random

from harness_rl.reward import correctness_plus_efficiency


def reward(episode):
    """The default reward with a little noise, so that no group is dropped for its equal rewards."""
    plain = correctness_plus_efficiency(episode)
    return None if plain is None else plain + random.random() / 1000
