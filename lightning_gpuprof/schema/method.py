"""The names of fine-tuning methods, such as ``lora:8+checkpointing``. `lightning_gpuprof.methods` applies them."""

import re
from dataclasses import dataclass

from lightning_gpuprof.errors import InputError

DEFAULT_RANK = 16
# Every method as users write it. The parser, its message and the commands' help all follow this list.
_FORMS = ("full", "head", "last:N", "norm", "bias", "lora[:RANK]", "dora[:RANK]", "qlora[:RANK]")
METHODS_LISTED = f"{', '.join(_FORMS[:-1])} or {_FORMS[-1]}"
_ADAPTERS = ("lora", "dora", "qlora")
_NUMBER = r":[1-9][0-9]{0,5}"
_ANY_FORM = "|".join(form.replace(":N", _NUMBER).replace("[:RANK]", f"(?:{_NUMBER})?") for form in _FORMS)
_NAME = re.compile(rf"({_ANY_FORM})(\+checkpointing)?")


@dataclass(frozen=True)
class Method:
    """A method's name, taken apart. ``str`` puts it together again."""

    kind: str
    number: int | None = None  # the blocks of `last`, or the adapters' rank where the name gives one
    checkpointing: bool = False

    def __str__(self) -> str:
        number = "" if self.number is None else f":{self.number}"
        return self.kind + number + ("+checkpointing" if self.checkpointing else "")

    @property
    def has_adapters(self) -> bool:
        return self.kind in _ADAPTERS

    @property
    def rank(self) -> int:
        return self.number or DEFAULT_RANK

    @property
    def quantize(self) -> str | None:
        """How the frozen layers are stored, as the ``quantize`` argument of `estimate`."""
        return "nf4" if self.kind == "qlora" else None


def parse(text: str) -> Method:
    """Read a method's name, or raise InputError with the names that there are."""
    match = _NAME.fullmatch(text.strip().lower())
    if match is None:
        raise InputError(
            f"{text!r} is no method. Use {METHODS_LISTED}, where N and RANK are 1 or more. "
            "Each may end in +checkpointing."
        )
    kind, _, number = match[1].partition(":")
    return Method(kind, int(number) if number else None, checkpointing=bool(match[2]))
