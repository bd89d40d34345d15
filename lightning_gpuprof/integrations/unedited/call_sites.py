"""Places in the user's program, and the loops that they lie in."""

import dis
import functools
from types import CodeType, FrameType

# A code object's id and a line in it, for each frame from the outermost. Hashing the code objects would be slow.
Site = tuple[tuple[int, int], ...]

_OUT_OF_A_HANDLER = "JUMP_BACKWARD_NO_INTERRUPT"  # exception handlers lie at a function's end, and jump back
_codes: dict[int, CodeType] = {}


def site_of(frame: FrameType | None) -> Site:
    """Where a call comes from. Frames of ``nn.Module``'s own machinery are left out, as hooks change them."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "lightning_gpuprof.")):
        frame = frame.f_back
    places = []
    while frame is not None:
        code = frame.f_code
        _codes[id(code)] = code
        places.append((id(code), frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(reversed(places))


def is_in_a_loop(site: Site) -> bool:
    return any(line in loop for code, line in site for loop in _loops_of(code))


@functools.lru_cache(maxsize=256)
def share_a_loop(first: Site, second: Site) -> bool:
    """Whether one loop holds both, in the function where their ways part."""
    for (code, line), (other_code, other_line) in zip(first, second, strict=False):
        if code != other_code:
            return False
        if line != other_line:
            return any(line in loop and other_line in loop for loop in _loops_of(code))
    return False


@functools.cache
def _loops_of(code_id: int) -> list[range]:
    """The lines of each loop: those of the instructions that a backward jump repeats."""
    code = _codes[code_id]
    spans = [(start, end, line) for start, end, line in code.co_lines() if line is not None]
    loops = []
    for jump in dis.get_instructions(code):
        is_jump = jump.opcode in dis.hasjrel or jump.opcode in dis.hasjabs
        if is_jump and jump.argval < jump.offset and jump.opname != _OUT_OF_A_HANDLER:
            lines = [line for start, end, line in spans if end > jump.argval and start <= jump.offset]
            loops.append(range(min(lines), max(lines) + 1))
    return loops
