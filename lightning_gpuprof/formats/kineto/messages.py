"""What Kineto's events tell of a collective's size and group. Each release and back end tells it in another place."""

import re
from math import prod
from typing import Any

from lightning_gpuprof.analysis.flops.registry import ITEM_BYTES
from lightning_gpuprof.schema.collectives import Message, collective_name
from lightning_gpuprof.schema.trace import Call

PARAMETERS = "record_param_comms"  # the operator in which torch describes a collective of NCCL
_GROUP_SIZE_ARGUMENT = 9  # of that operator
_MARK = re.compile(r" \[(\d{1,18}) bytes, (\d{1,9}) ranks(, blocking)?\]$")
_OUTPUT_THEN_INPUT = ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_", "c10d::alltoall_base_")
_SCALAR_TYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_SCALAR_TYPES |= {"Short": "int16", "Char": "int8", "Byte": "uint8", "ComplexFloat": "complex64"}


def marked(name: str, own_bytes: int, ranks: int, blocks: bool = False) -> str:
    """Add a collective's size to the name of our range around it, as only its name reaches a trace."""
    return f"{name} [{own_bytes} bytes, {ranks} ranks{', blocking' if blocks else ''}]"


def of_parameters(collective: Any, inputs: Any, outputs: Any, dtype: Any, ranks: Any) -> Message | None:
    """The message in what torch attaches to `PARAMETERS` and its kernels. `inputs` and `outputs` count elements."""
    name = collective_name(collective) if isinstance(collective, str) else None
    if name is None:
        return None
    elements = _count(outputs if name == "scatter" else inputs)
    item_bytes = _item_bytes(_SCALAR_TYPES.get(str(dtype), str(dtype).lower()))
    own_bytes = None if elements is None or not item_bytes else elements * item_bytes
    return Message(name, own_bytes, _count(ranks) or None)


def of_range(text: str, call: Call | None) -> Message | None:
    """The message in the name and the inputs of an operator or a range. Its name is empty if they do not tell it."""
    name = collective_name(text) or ""
    if mark := _MARK.search(text):
        return Message(name, int(mark[1]), int(mark[2]), blocks=bool(mark[3]))
    if call is None:
        return None
    if text == PARAMETERS:
        has_group = len(call.scalars) > _GROUP_SIZE_ARGUMENT
        return Message(name, ranks=_count(call.scalars[_GROUP_SIZE_ARGUMENT]) or None) if has_group else None
    sizes = [prod(shape) * _item_bytes(dtype or "") for shape, dtype in zip(call.shapes, call.dtypes, strict=False)]
    if text in _OUTPUT_THEN_INPUT and len(sizes) > 1 and all(sizes[:2]):
        part, whole = sorted(sizes[:2])
        return Message(name, sizes[1], None if name == "all_to_all" else whole // part)
    is_of_back_end = "::" not in text  # such as nccl:all_reduce, whose arguments are the inputs
    if is_of_back_end and name != "scatter" and sizes and all(sizes):
        return Message(name, sum(sizes))
    return None


def _item_bytes(dtype: str) -> int:
    """The size of one element; 0 if the dtype is unknown."""
    return 1 if dtype.startswith(("int8", "uint8", "bool", "float8")) else ITEM_BYTES.get(dtype, 0)


def _count(value: Any) -> int | None:
    text = str(value)
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def only_group_size(groups: Any) -> int | None:
    """The size of the process groups in a trace's ``pg_config``, if they all have the same."""
    if not isinstance(groups, list):
        return None
    sizes = {_count(group.get("pg_size")) if isinstance(group, dict) else None for group in groups}
    return sizes.pop() if len(sizes) == 1 else None
