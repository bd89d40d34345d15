"""A model's repeated blocks, such as a transformer's layers."""

from collections.abc import Iterator

from torch import nn


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules with parameters that stand in a list, or beside others of their class in a sequence."""
    children = [child for child in module.children() if any(True for _ in child.parameters())]
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    for child in children:
        siblings = [other for other in children if type(other) is type(child)]
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_stack and not is_container and (len(siblings) > 1 or isinstance(module, nn.ModuleList)):
            yield child
        else:
            yield from repeated_blocks(child)
