"""A thread's signature, on releases of torch that hold no reference to their thread-local objects."""

import threading
from concurrent.futures import ThreadPoolExecutor

from lightning_gpuprof.torch_internals import autograd


def test_a_signature_outlasts_the_reuse_of_freed_memory():
    def sign_and_ask():
        thread = threading.get_ident()
        autograd.tag_thread()
        others = [thread + offset for offset in range(1, 1000)]  # these would take the place of a freed number
        return autograd.served_thread() == thread not in others

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(sign_and_ask).result()
