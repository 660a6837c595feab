"""The choice of a budget, on a simulated link, and the gauge that it reads."""

import random
from itertools import pairwise
from unittest import mock

import pytest

from lowrank_core.links import gauge
from lowrank_core.links.gauge import Gauge, Reading
from lowrank_core.planning.auto_bits import AutoBits

CHUNKS = ((0.5, 0.2), (0.67, 0.2), (0.83, 0.25), (1.0, 0.35))
"""When each leaves, as a share of the step's work, and its share of the bytes."""


def a_step(bits, seconds_a_bit, noise):
    work, transfer, free_at = noise.uniform(0.9, 1.1), bits * seconds_a_bit * noise.uniform(0.85, 1.15), 0.0
    for leaves_at, share in CHUNKS:
        free_at = max(free_at, leaves_at * work) + share * transfer
    return Reading(work, bits, transfer, free_at - work, (1 - CHUNKS[0][0]) * work)


def simulate(links, seed, fewest=0.05):
    """Return each step's budget and waiting. A reading arrives a step late."""
    auto, noise, bits, last, steps = AutoBits(fewest, 1.07), random.Random(seed), 1.07, None, []
    for seconds_a_bit in links:
        reading = a_step(bits, seconds_a_bit, noise)
        steps.append((bits, reading.waiting / reading.work))
        if last is not None and (chosen := auto.choose(bits, last)) != bits:
            bits = chosen
            auto.begin_anew()
        last = reading
    return steps


@pytest.mark.parametrize("seed", range(10))
def test_within_30_steps_it_has_followed_a_tenfold_fall_and_the_recovery(seed):
    steps = simulate([0.2] * 50 + [2.0] * 100 + [0.2] * 100, seed)
    assert {bits for bits, _ in steps[:50] + steps[180:]} == {1.07}
    assert all(waiting < 0.15 and bits > 0.07 for bits, waiting in steps[80:150])


@pytest.mark.parametrize("seconds_a_bit", [0.1, 0.3, 0.33, 0.36, 0.5, 0.7, 1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_on_a_steady_link_it_settles(seconds_a_bit, seed):
    budgets = [bits for bits, _ in simulate([seconds_a_bit] * 3000, seed)]
    changes = [later / earlier for earlier, later in pairwise(budgets) if later != earlier]
    assert len(changes) <= 3 and all(change < 1 for change in changes[:-1])


def test_one_slow_step_changes_nothing_and_the_floor_holds():
    assert {bits for bits, _ in simulate([0.1] * 20 + [50] + [0.1] * 20, 0)} == {1.07}
    assert simulate([50] * 40, 0, fewest=0.32)[-1][0] == 0.32


def test_the_gauge_leaves_out_the_latency_and_counts_messages_that_overlap_once():
    measure = Gauge()
    measure.latency = 0.5
    with mock.patch.object(gauge.time, "perf_counter", side_effect=[10, 11, 13, 14, 14]):
        first, second = measure.transferring(), measure.transferring()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None), second.__exit__(None, None, None)
        measure.end_step(seconds=10, waited=1.5, sent=800, is_in_background=False)
    assert measure.own == Reading(work=8.5, sent=800, transfer=4, waiting=1, cover=2.5) and measure.own.rate == 200


def test_waiting_for_a_slower_node_is_not_put_down_to_the_link():
    early, late = Reading(1, 100, 3, 2.1, 0.5), Reading(3, 100, 0.2, 0.1, 0.6)
    assert Reading.from_header(list(map(max, early.as_header(), late.as_header()))) == Reading(3, 100, 0.2, 0.1, 0.5)
