"""Seeded properties over shapes, ranks, shard boundaries and settings."""

import copy
import itertools
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fsdp_lowrank
from lowrank_core import devices
from lowrank_core.codecs import levels
from lowrank_core.links.message import Message
from lowrank_core.method import refresh as method
from lowrank_core.method.adam import rotate_second_moment
from lowrank_core.method.norm_sketch import CountSketch, bucket_count, draw_hashes, folds_of
from lowrank_core.planning.budget import make_plan
from lowrank_core.planning.schedule import Schedule
from lowrank_core.planning.selection import Parameter
from lowrank_core.settings import read_settings
from lowrank_core.spans import Span
from lowrank_core.storage.pieces import assemble, covers, part
from lowrank_tools.training.cores_audit import Follower

seeds = st.integers(0, 1000)


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def cut(numel, cuts):
    return [Span(*ends) for ends in pairwise([0, *sorted(at % (numel + 1) for at in cuts), numel])]


@settings(max_examples=30)
@given(
    st.integers(2, 30), st.integers(2, 30), st.integers(1, 4), st.integers(2, 5), st.sampled_from([None, 0.05]), seeds
)
def test_the_engine_follows_the_reference_in_fp64(rows, columns, rank, every, max_norm, seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(columns, rows).double()
    twin, chosen = copy.deepcopy(model), {"rank": rank, "refresh_every": every, "max_grad_norm": max_norm, "seed": seed}
    optimizer = fsdp_lowrank.wrap(model, rule="adam", eps=1e-4, wire_bits=32, compress="weight", **chosen)
    follower = Follower(twin, optimizer)
    for inputs in torch.randn(6, 40, columns).double():
        model(inputs).sin().mean().backward()
        optimizer.step()
        follower.follow(twin(inputs).sin().mean(), max_norm)
    assert follower.distance(model.state_dict()) < 1e-3


def uneven_matrix(rows, columns, node_size, chosen, block):
    torch.manual_seed(0)
    model = torch.nn.Linear(columns, rows)
    with mock.patch.object(devices, "CPU", devices.Tactics(block, cheap_matmuls=False)):
        optimizer = fsdp_lowrank.wrap(
            model, lr=0.01, eps=1e-3, wire_bits=32, compress="weight", node_size=node_size, **chosen
        )
    for inputs in torch.randn(5, 40, columns):
        model(inputs).sin().mean().backward()
        optimizer.step()
    return model.weight.detach()


OPTIONS = {
    "rank": st.integers(1, 3),
    "refresh_every": st.integers(2, 4),
    "residual": st.booleans(),
    "equalize": st.booleans(),
}


@settings(max_examples=15)
@given(
    st.integers(1, 14),
    st.integers(1, 14),
    st.sampled_from([(3, 3), (4, 2), (4, 4)]),
    st.fixed_dictionaries(OPTIONS),
    st.integers(1, 40),
)
def test_shards_that_cut_through_rows_give_the_unsharded_result(ranks, rows, columns, layout, chosen, block):
    whole = uneven_matrix(rows, columns, 1, chosen, 1 << 20)
    for weight in ranks(layout[0]).run(uneven_matrix, rows, columns, layout[1], chosen, block):
        torch.testing.assert_close(weight, whole, atol=2e-4, rtol=0)


@given(st.sampled_from([(2, 0.45), (4, 0.16), (8, 0.01), (16, 0.004), (32, 0)]), st.integers(-25, 25), seeds)
def test_the_codec_has_its_size_and_precision_at_any_magnitude(case, exponent, seed):
    (bits, error), blocks = case, normal(seed, 20, levels.BLOCK)
    data = levels.encode(blocks * 10.0**exponent, bits)
    assert data.shape == (20, levels.block_bytes(bits))
    assert (
        levels.decode(data, bits, torch.float32) - blocks * 10.0**exponent
    ).double().norm() <= error * blocks.norm() * 10.0**exponent


@pytest.mark.parametrize("bits", [2, 4, 8, 16, 32])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_the_codec_keeps_zeros_and_never_hides_a_non_finite_number(bits, poison):
    blocks = torch.zeros(2, levels.BLOCK)
    blocks[1, 3] = poison
    zeros, poisoned = levels.decode(levels.encode(blocks, bits), bits, torch.float32)
    assert not zeros.any() and not poisoned.isfinite().all()


@pytest.mark.parametrize("bits", [2, 4, 8, 16])
def test_zeros_among_other_numbers_arrive_as_zeros(bits):
    is_kept = normal(1, 50, levels.BLOCK) < torch.linspace(-2, 2, 50)[:, None]
    blocks = normal(0, 50, levels.BLOCK) * is_kept
    arrived = levels.decode(levels.encode(blocks, bits), bits, torch.float32)
    assert not arrived[~is_kept].any() and (arrived - blocks).norm() < 0.5 * blocks.norm()


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("bits", [2, 4, 8, 16])
def test_encoding_peaks_at_8_bytes_an_element_with_the_input_or_its_padded_copy(bits):
    blocks, message = normal(0, 4096, levels.BLOCK), Message("a test", torch.zeros(1))
    limit = levels.ENCODING_BYTES * blocks.numel()
    assert levels.ENCODING_BYTES == 8 and blocks.nbytes + peak_bytes(lambda: levels.encode(blocks, bits)) <= limit
    assert blocks.nbytes < peak_bytes(lambda: message.put("uneven", blocks.view(1, -1)[:, 1:], bits)) <= limit


def count_sketch(count, numel, seed):
    hashes = draw_hashes(count * folds_of(numel), numel, bucket_count(count * numel), seed)
    return CountSketch(hashes._replace(signs=hashes.signs.float()), torch.float32)


@settings(max_examples=20)
@given(st.sampled_from([64, 509, 512, 1024]), st.integers(1, 6), st.sampled_from(["row", "column", "element"]), seeds)
def test_outliers_at_one_place_of_every_layer_do_not_upset_the_norm(width, layers, kind, seed):
    values, at = normal(seed, layers, width, width), seed % width
    values[:, slice(None) if kind == "column" else at, slice(None) if kind == "row" else at] *= 1e4
    sketch = count_sketch(layers, width**2, seed)
    sketch.add(values.flatten(1), 0, 0, folds_of(width**2))
    assert float(sketch.result().norm()) == pytest.approx(float(values.norm()), rel=0.1)


@given(st.integers(1000, 900_000), st.integers(1, 3), st.lists(st.integers(0, 10**6), max_size=4), seeds)
@example(333_541, 1, [], 0)  # Folds with a common mean must not share their signs, or they cancel.
def test_the_count_sketch_gives_the_norm_however_the_matrices_are_cut(numel, count, cuts, seed):
    values, folds = normal(seed, count, numel) + 1, folds_of(numel)
    whole, in_pieces = (count_sketch(count, numel, seed) for _ in range(2))
    whole.add(values, 0, 0, folds)
    for index, flat in enumerate(values):
        for span in cut(numel, cuts):
            in_pieces.add(span.of(flat)[None], span.start, index * folds, folds)
    torch.testing.assert_close(in_pieces.result(), whole.result(), atol=1e-3, rtol=1e-4)
    assert float(whole.result().norm()) == pytest.approx(float(values.norm()), rel=0.12)


@given(st.integers(1, 60), st.lists(st.integers(0, 99), max_size=5), st.lists(st.integers(0, 99), max_size=5))
def test_saved_spans_reassemble_onto_any_other_cut(numel, old, new):
    values = torch.arange(numel).float()
    parts = [part(span, span.of(values)) for span in cut(numel, old) if span.length]
    assert all(
        covers(parts, span) and torch.equal(assemble(parts, span, values), span.of(values)) for span in cut(numel, new)
    )
    assert not covers(parts[1:], Span(0, numel))


@given(st.sampled_from(["zero", "rank one", "huge", "tiny", "plain"]), st.integers(1, 12), st.integers(0, 30), seeds)
def test_a_refresh_gives_an_orthonormal_basis_that_keeps_the_momentum(kind, rank, extra, seed):
    rows = rank + extra
    basis, sketch = method.orthonormalize(normal(seed, 2, rows, rank)), normal(seed + 1, 2, rows, rank)
    size = {"zero": 0, "huge": 1e14, "tiny": 1e-30}.get(kind, 1)
    first = normal(seed + 2, 2, rank, rank) * size * (kind != "rank one")
    sketch = size * (sketch[..., :1] * sketch[:, :1] if kind == "rank one" else sketch)
    new, core, overlap, carried, old_core = method.refresh(sketch.clone(), basis, first, 0.9)
    second = rotate_second_moment(first.square(), overlap)
    for given_core, its_basis in ((core, new), (old_core, basis)):
        torch.testing.assert_close(given_core, its_basis.mT @ sketch, atol=1e-3 * size + 1e-37, rtol=0)
    assert all(tensor.isfinite().all() for tensor in (new, core, carried, second)) and (second >= 0).all()
    torch.testing.assert_close(new.mT @ new, torch.eye(rank).expand(2, -1, -1), atol=0.02, rtol=0)
    torch.testing.assert_close(
        new @ (0.9 * carried + 0.1 * core), 0.9 * basis @ first + 0.1 * sketch, atol=0.01 * size, rtol=0
    )


@given(
    st.lists(st.tuples(st.integers(200, 3000), st.integers(200, 3000)), min_size=6, max_size=12),
    st.integers(5, 150),
    seeds,
)
def test_plan_and_adaptive_schedule_keep_the_budget_without_peaks(shapes, compression, seed):
    parameters = [Parameter(str(index), shape) for index, shape in enumerate(shapes)]
    plan = make_plan(parameters, read_settings({"compression": compression}), 4)
    matrices, sizes = list(plan.matrices.values()), []
    schedule = Schedule([(matrix, 1) for matrix in matrices], plan.fixed_bytes)
    schedule.adapt(normal(seed, len(matrices)).sigmoid().tolist())
    for step in range(1, 201):
        sides = schedule.sides(step)
        schedule.advance(step, sides)
        sizes.append(
            plan.fixed_bytes + sum(m.core_bytes if s is None else m.sketch_bytes[s] for m, s in zip(matrices, sides))
        )
    assert plan.all_reduce_bytes * len(sizes) / sum(sizes) >= compression
    assert max(sizes[2:]) <= max(2 * plan.average_bytes, plan.fixed_bytes + 1.5 * max(m.peak_bytes for m in matrices))


def test_bases_that_miss_more_are_refreshed_sooner():
    plan = make_plan([Parameter(name, (256, 256)) for name in "ab"], read_settings({"rule": "adam"}), 4)
    schedule = Schedule([(matrix, 1) for matrix in plan.matrices.values()], plan.fixed_bytes)
    schedule.adapt([0.3, 0.7])
    assert schedule.clocks[0].rate > 2 / 3 > schedule.clocks[1].rate
