"""Whose backward a thread runs. Autograd has one thread for each GPU, which serves all the threads that train on it.

torch copies a thread's local objects to whichever thread runs a node of its backward, and so a signature among them.
"""

import threading

from lightning_gpuprof.torch_internals.features import Feature, find

THREAD_TAGS = Feature(
    "torch._C:_stash_obj_in_tls",
    "torch._C:_is_key_in_tls",
    without="The work of other threads that train may be taken for the step's",
)
# Some releases, 2.8 and 2.11 among them, take no reference to what they store, and drop one as the thread ends. So the
# signature is the key alone, and the value one that Python never frees.
_NO_VALUE = 0
_stash, _has = map(find, THREAD_TAGS.needs)
_keys: dict[int, str] = {}  # of the threads that have signed
_last_signer: int | None = None  # stands in for the signatures where torch cannot carry them


def tag_thread() -> None:
    """Before a thread runs backward. The signature lasts as long as the thread."""
    global _last_signer
    thread = threading.get_ident()
    if not (_stash and _has):
        THREAD_TAGS.available()
        _last_signer = thread
    elif not _has(key := _keys.setdefault(thread, f"lightning_gpuprof.thread.{thread}")):
        _stash(key, _NO_VALUE)


def works_for(thread: int) -> bool:
    """Whether the calling thread is that one, or autograd's while it runs a backward of that one."""
    return threading.get_ident() == thread or served_thread() == thread


def served_thread() -> int | None:
    """The thread that the calling one works for, which may be itself; None if that thread has not signed."""
    if _last_signer is not None:
        return _last_signer
    for thread, key in list(_keys.items()):
        if _has(key):
            return thread
    return None
