"""The allocator's replay and the search for the largest batch, on logs whose answers follow from arithmetic."""

from math import isqrt

import pytest

from lightning_gpuprof.estimation import allocator
from lightning_gpuprof.estimation.batch_search import fits_safely, largest_fitting
from lightning_gpuprof.estimation.events import Allocation, BackwardStart, Free, MemoryLog

MIB = 2**20
CAPACITY = 10_000 * MIB


def step(activations_mib, weights_mib=1000, gradients_mib=0):
    """Backward frees the activations before it makes the gradients."""
    activations = [Allocation(10 + index, size * MIB) for index, size in enumerate(activations_mib)]
    backward = [*(Free(each.identity) for each in activations), Allocation(1, gradients_mib * MIB)]
    events = [*activations, BackwardStart(), *backward, Free(1, is_zero_grad=True)]
    return MemoryLog([Allocation(0, weights_mib * MIB)], events)


def search(log_at):
    sizes = []
    return largest_fitting(lambda size: sizes.append(size) or log_at(size), CAPACITY), sizes


def test_a_lasting_allocation_is_made_once_however_often_it_recurs():
    batch = [Allocation(0, 20 * MIB, once=True), Allocation(1, 40 * MIB), Free(1), Free(7)]
    for memory in (allocator.replay([], batch * 2, CAPACITY), allocator.exact_sizes([], batch * 2)):
        assert memory.changes == {1: 40 * MIB, 2: -40 * MIB, 5: 40 * MIB, 6: -40 * MIB}
        assert memory.peak_bytes == memory.reserved_bytes == 60 * MIB


def test_a_step_that_cannot_fit_is_replayed_to_its_end():
    memory = allocator.replay(*step([8000, 8000]), CAPACITY)
    assert memory.peak_bytes == memory.reserved_bytes == 17_000 * MIB


def test_a_linear_step_is_logged_at_most_three_times():
    batch, sizes = search(lambda size: step([10 * size]))
    assert 0.93 * 900 < batch <= 0.95 * 900 and len(sizes) <= 3


@pytest.mark.parametrize(
    ("activations", "limit"),
    [(lambda size: [10 * size**2], isqrt(900)), (lambda size: [20] * size, 450)],
    ids=["sizes", "count"],
)
def test_a_step_that_is_not_linear_is_searched_by_steps(activations, limit):
    batch, sizes = search(lambda size: step(activations(size)))
    assert 0.9 * limit < batch < limit and len(sizes) == len(set(sizes)) <= 20


@pytest.mark.parametrize(
    ("weights_mib", "batch", "sizes"), [(10_002, 0, [2]), (9500, 0, [2, 1]), (8500, 1, [2, 1]), (7500, 2, [2, 3])]
)
def test_few_logs_are_asked_for_where_little_fits(weights_mib, batch, sizes):
    assert search(lambda size: step([1000 * size], weights_mib)) == (batch, sizes)


def test_the_last_gradients_may_stay_until_backward():
    log = step([7000], gradients_mib=3000)
    assert allocator.fits(*log, CAPACITY) and not fits_safely(log, CAPACITY)
    assert fits_safely(step([4000], gradients_mib=3000), CAPACITY)


@pytest.mark.parametrize("is_input", [False, True])
def test_the_last_batch_may_stay_until_the_next_has_arrived(is_input):
    log = MemoryLog([], [Allocation(0, 6000 * MIB, is_input=is_input), Free(0)])
    assert fits_safely(log, CAPACITY) is not is_input


@pytest.mark.parametrize(("first_size", "does_run"), [(0, True), (3000 * MIB, False)])
def test_half_precision_weights_may_have_been_cast_on_the_gpu(first_size, does_run):
    """The second weight takes half of the first one's float32 segment, whose other half no activation fits."""
    weights = [Allocation(index, 1500 * MIB, first_size=first_size) for index in range(2)]
    assert fits_safely(MemoryLog(weights, [Allocation(2, 6000 * MIB), Free(2)]), CAPACITY) is does_run


def test_weights_that_do_not_fit_in_float32_were_not_cast_on_the_gpu():
    weights = [Allocation(0, 6000 * MIB, first_size=12_000 * MIB)]
    assert fits_safely(MemoryLog(weights, [Allocation(1, 3000 * MIB), Free(1)]), CAPACITY)
