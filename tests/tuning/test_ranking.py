"""The choice among timings, which here are drawn at random."""

from random import Random

import pytest

from jitcache.tuning.ranking import rank


def ranked(true_times, seed, noise=0.02):
    rng, orders = Random(seed), []

    def measure(order):
        orders.append(tuple(order))
        clock = rng.uniform(1, 1.01)  # which a whole turn shares
        stalls = [3 if rng.random() < 0.05 else 1 for _ in order]
        noisy = (true_times[it] * clock * rng.gauss(1, noise) for it in order)
        return [time * stall for time, stall in zip(noisy, stalls, strict=True)]

    return (*rank(range(len(true_times)), measure), orders)


@pytest.mark.parametrize("seed", range(3))
def test_the_winner_is_within_two_percent_of_the_best(seed):
    for case in range(30):
        rng = Random(f"{seed} {case}")
        true_times = [rng.uniform(10, 14) for _ in range(24)]
        assert true_times[ranked(true_times, case)[0]] <= 1.02 * min(true_times)


def test_the_default_stays_among_equals():
    assert {ranked([10.0] * 24, seed)[0] for seed in range(50)} == {0}
    assert ranked([10.0, 9.95], 0, noise=0)[0] == 0


def test_turns_are_shuffled_and_finalists_are_timed_again_with_the_default():
    winner, times, orders = ranked([30, 20, 10, 10.5, 25], 0)
    assert winner == 2 and len(set(orders[:10])) > 5
    assert {number: len(it) for number, it in times.items()} == {
        0: 100,
        1: 10,
        2: 100,
        3: 100,
        4: 10,
    }
