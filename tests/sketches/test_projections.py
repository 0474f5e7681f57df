"""What makes sketches usable: they estimate an error, and the sketches of parts add up."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainprint.sketches.draws import draw_normal, draw_uniform
from trainprint.sketches.projections import project_activation, project_parameter

shapes = st.lists(st.integers(1, 24), min_size=1, max_size=4)
seeds = st.integers(0, 2**31)


def draw(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def whole(tensor):
    return project_parameter(tensor, tensor.shape, [0] * tensor.ndim)


@given(shapes, seeds, st.booleans())
def test_a_sketch_estimates_the_norm_of_a_difference(shape, seed, is_one_element):
    tensor, error = draw(shape, seed), draw(shape, seed + 1) * 1e-9
    if is_one_element:
        error.view(-1)[:-1] = 0
    for project in (whole, project_activation):
        estimate = (project(tensor + error).values - project(tensor).values).norm()
        assert 0.5 < estimate / error.norm() < 1.6


@given(shapes, seeds, st.data())
def test_the_sketches_of_shards_add_up(shape, seed, data):
    tensor, axis = draw(shape, seed), data.draw(st.integers(0, len(shape) - 1))
    cut = data.draw(st.integers(0, shape[axis]))
    offsets = [cut if each == axis else 0 for each in range(len(shape))]
    first, second = tensor.split([cut, shape[axis] - cut], axis)
    parts = project_parameter(first, shape, [0] * len(shape)).values + project_parameter(second, shape, offsets).values
    torch.testing.assert_close(parts, whole(tensor).values, rtol=0, atol=1e-11)


@given(st.integers(2, 40), st.integers(1, 40), seeds)
def test_a_pooled_sketch_ignores_the_order_and_the_split_of_rows(rows, columns, seed):
    tensor = draw((rows, columns), seed)
    parts = sum(project_activation(part).pooled for part in tensor.roll(1, 0).chunk(2))
    torch.testing.assert_close(parts, project_activation(tensor).pooled, rtol=0, atol=1e-11)


def test_stored_sketches_keep_their_meaning():
    """Golden files hold sketches, so these numbers must never change."""
    tensor = torch.arange(12.0).view(3, 4)
    activation = project_activation(tensor)
    found = [float(each[5]) for each in (whole(tensor).values, activation.values, activation.pooled)]
    assert found == pytest.approx([0.24547410060013886, -1.25, -7.4404546101371904], rel=1e-12)


@given(st.integers(1, 100), seeds)
def test_draws_in_fp64_are_those_of_fp32_and_leave_the_generator_alike(count, seed):
    for wide_draw, narrow_draw in ((draw_normal, torch.randn), (draw_uniform, torch.rand)):
        one, other = (torch.Generator().manual_seed(seed) for _ in range(2))
        wide = wide_draw(torch.empty(count, dtype=torch.float64), one)
        torch.testing.assert_close(wide.float(), narrow_draw(count, generator=other), rtol=1e-5, atol=1e-5)
        assert torch.equal(one.get_state(), other.get_state())
