"""Where a layer stands in the model, by its name."""

from collections.abc import Iterator

from lightning_gpuprof.schema.records import Layer


def ancestors(name: str) -> Iterator[str]:
    """The innermost first, down to the root's empty name."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def is_inside(name: str, ancestor: str) -> bool:
    """Also if the two are the same."""
    return not ancestor or name == ancestor or name.startswith(f"{ancestor}.")


def around(layers: dict[str, Layer], name: str) -> list[Layer]:
    """The modules that hold this one, the innermost first."""
    return [layers[ancestor] for ancestor in ancestors(name) if ancestor in layers]
