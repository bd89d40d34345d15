"""Whose backward a thread runs. Autograd has one thread for each GPU, which serves all the threads that train on it.

torch copies a thread's local objects to whichever thread runs a node of its backward, and so a signature among them.
"""

import threading

from lightning_gpuprof.torch_internals.features import Feature, find

SIGNATURES = Feature(
    "torch._C:_stash_obj_in_tls",
    "torch._C:_is_key_in_tls",
    "torch._C:_get_obj_in_tls",
    without="The work of other threads that train may be taken for the step's",
)
_KEY = "lightning_gpuprof.thread"
_stash, _has, _get = map(find, SIGNATURES.needs)
_last_signer: int | None = None  # stands in for the signatures where torch cannot carry them


def sign() -> None:
    """Before a thread runs backward. The signature lasts as long as the thread."""
    global _last_signer
    if not (_stash and _has and _get):
        SIGNATURES.available()
        _last_signer = threading.get_ident()
    elif not _has(_KEY):
        _stash(_KEY, threading.get_ident())


def client() -> int | None:
    """The thread that the calling one works for, which may be itself; None if that thread has not signed."""
    if _last_signer is not None:
        return _last_signer
    return _get(_KEY) if _has and _get and _has(_KEY) else None
