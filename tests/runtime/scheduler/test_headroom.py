"""What the KV cache may take of a device."""

import random

from llmctl.runtime.scheduler.headroom import Headroom


def test_the_counts_come_out_of_what_the_kv_cache_leaves():
    assert Headroom(2000, 0, 990, counts_bytes=10).share(0.9, 0) == 900
    assert Headroom(2000, 0, 990, counts_bytes=10).share(0.9, 100) == 810
    assert Headroom(2000, 0, 990).share(0.5, 0) == 495


def test_half_of_what_it_leaves_stays_free():
    rng = random.Random(0)
    for _ in range(500):
        free, counts, fraction = rng.randrange(10**9), rng.randrange(10**9), rng.choice([1, rng.random()])
        share = Headroom(2**40, 0, free, counts).share(fraction, 0)
        assert free * fraction - 1 <= share <= (free + counts) * fraction
        assert free - share >= free * (1 - fraction) / 2
