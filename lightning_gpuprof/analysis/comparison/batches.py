"""Whether two runs' steps take the same batch. If not, a ratio of their step times says nothing of their speed."""

from math import isclose

from lightning_gpuprof.schema.summary import Summary

LIKE_TOKENS_WITHIN = 0.1  # sequences vary in length, and two runs may draw different ones


def batches_differ(one: Summary, other: Summary, *, per_update: bool = False) -> bool:
    """In samples, or in tokens that are no padding. What a run does not tell, as a trace does not, is no difference."""
    ours, theirs = (run.steps_per_update if per_update else 1 for run in (one, other))
    if one.batch_size and other.batch_size and ours * one.batch_size != theirs * other.batch_size:
        return True
    tokens = ours * _unpadded_tokens(one), theirs * _unpadded_tokens(other)
    return all(tokens) and not isclose(*tokens, rel_tol=LIKE_TOKENS_WITHIN)


def is_like_for_like(one: Summary, other: Summary) -> bool:
    """Whether nothing in their device, precision or batch is known to set the times of their layers apart."""
    settings = ((one.device.name, other.device.name), (one.precision, other.precision))
    return all(None in pair or pair[0] == pair[1] for pair in settings) and not batches_differ(one, other)


def _unpadded_tokens(run: Summary) -> float:
    return (run.tokens_per_step or 0) * (1 - (run.padding_share or 0))
