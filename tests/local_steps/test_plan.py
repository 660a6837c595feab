import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowrank_core import LowRankError
from lowrank_core.codecs.levels import wire_bytes
from lowrank_core.planning.selection import Parameter
from lowrank_core.planning.syncs import plan_syncs
from lowrank_core.settings import read_settings

SHAPES = st.lists(st.tuples(st.integers(40, 300), st.integers(40, 300)), min_size=1, max_size=5)


def plan_for(shapes, **settings):
    parameters = [Parameter(f"m{index}", shape, embedding=index == 1) for index, shape in enumerate(shapes)]
    return parameters, plan_syncs([*parameters, Parameter("bias", (7,))], read_settings(settings), 4)


@given(SHAPES, st.integers(1, 12), st.floats(0.7, 20))
def test_windows_visit_every_number_equally_often_within_the_budget(shapes, local_steps, bits_a_sync):
    compression = max(1.01, 32 * local_steps / bits_a_sync)
    parameters, plan = plan_for(shapes, local_steps=local_steps, compression=compression)
    visits, sent, steps = {p.name: torch.zeros(p.numel) for p in parameters} | {"bias": torch.zeros(7)}, 0, 30
    for step in range(1, steps * local_steps + 1):
        part, turn = plan.part_after(step)
        for fragment in part:
            for window in fragment.windows(turn):
                window.of(visits[fragment.name]).add_(1)
                sent += wire_bytes(window.length, fragment.bits)
    assert all(count.min() >= 1 and count.max() - count.min() <= 1 for count in visits.values())
    assert visits["bias"].min() == steps
    assert sent / steps / local_steps <= plan.all_reduce_bytes / compression


@pytest.mark.parametrize(("compression", "bits", "is_whole"), [(None, 2, True), (500, 2, False), (70, 4, True)])
def test_the_budget_chooses_bits_and_windows(compression, bits, is_whole):
    _, plan = plan_for([(256, 256)] * 3, local_steps=10, compression=compression)
    assert (plan.bits, all(fragment.share == 1 for part in plan.parts for fragment in part)) == (bits, is_whole)
    sizes = [sum(fragment.average_bytes for fragment in part) for part in plan.parts]
    assert max(sizes) < 1.1 * min(sizes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local_steps": 10, "rank": 8}, "'rank' is for cores"),
        ({"local_steps": 10, "preset": "tsr-adam"}, "Remove the preset"),
        ({"local_steps": 10, "sync_delay": 11}, "at most 'local_steps'"),
        ({"local_steps": 10**6}, "at most 1000"),
        ({"outer_lr": 0.7}, "Set 'local_steps' too"),
        ({"local_steps": 2, "compression": 10**5}, "raise 'local_steps'"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(LowRankError, match=message):
        plan_for([(64, 64)], **settings)
