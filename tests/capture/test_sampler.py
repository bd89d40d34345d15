"""The thread that samples the loop's stack."""

import threading
import weakref

from lightning_gpuprof.capture.user_code import Sampler
from lightning_gpuprof.schema.diagnosis import OUR_WORK


class Activation:
    pass


def test_a_function_that_returns_during_a_sample_frees_its_own_variables():
    """Kineto would miss a tensor that the sampler's thread frees."""
    in_layer, sampling, returned = threading.Event(), threading.Event(), threading.Event()
    freed_by = []

    def read(_stack):
        if in_layer.is_set():
            reads.append(None)
        if len(reads) == 2:  # the first may be of a stack from before the layer
            sampling.set()
            returned.wait(30)
        return OUR_WORK

    def layer():
        activation = Activation()
        weakref.finalize(activation, lambda: freed_by.append(threading.get_ident()))
        in_layer.set()
        assert sampling.wait(30)

    reads = []
    sampler = Sampler(read)
    layer()
    returned.set()
    sampler.stop()
    assert freed_by == [threading.get_ident()]
