"""Tells where in the user's code a call comes from, and which loops and branches it lies in.

The order of events alone cannot tell some common loops apart, so the step finder asks about the code's structure:

- `share_a_loop`: a model that runs again without a fetch is on a new batch, unless it runs in a loop over chunks.
- `are_alternatives`: the calls with and without DDP's ``no_sync`` are on two lines, and yet are the same forward.
- `is_in_a_loop`: a call before the training loop, as to see the output's shape, is no part of the first step.

The answers come from the bytecode, which every running function has, while its source may be missing or have changed.
"""

import dis
import functools
from types import CodeType, FrameType
from typing import NamedTuple

# A code object's id and a line in it, for each frame from the outermost. Hashing the code objects would be slow.
CallSite = tuple[tuple[int, int], ...]

_LIBRARIES = ("torch.", "lightning_gpuprof.")
_JUMP_OUT_OF_A_HANDLER = "JUMP_BACKWARD_NO_INTERRUPT"  # exception handlers lie at a function's end, and jump back
_NEVER_FALL_THROUGH = (
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_ABSOLUTE",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE",
    "RERAISE",
)
_codes: dict[int, CodeType] = {}  # every code object seen so far, kept alive so that its id is never reused
_library_codes: set[int] = set()


class _Divergence(NamedTuple):
    """The function in which the stacks of two call sites first differ, and the line of each in it."""

    code_id: int
    first: int
    second: int


class _Instruction(NamedTuple):
    line: int | None
    following: int | None  # the offset of the next one, if it can run next
    target: int | None  # where it jumps


def is_of_the_user(frame: FrameType) -> bool:
    """Whether a frame is neither torch's nor ours."""
    return not frame.f_globals.get("__name__", "").startswith(_LIBRARIES)


def site_of(frame: FrameType | None) -> CallSite:
    """The call site of a frame. Frames of torch and of ours are left out, as hooks and patches change them."""
    places = []
    while frame is not None:
        code_id = id(frame.f_code)
        if code_id not in _codes:
            _codes[code_id] = frame.f_code
            if not is_of_the_user(frame):
                _library_codes.add(code_id)
        if code_id not in _library_codes:
            places.append((code_id, frame.f_lineno or 0))
        frame = frame.f_back
    places.reverse()
    return tuple(places)


def line_of(frame: FrameType | None) -> tuple[int, int] | None:
    """The innermost instruction of the user's. It is a cheap key for a call whose `site_of` has been taken before."""
    while frame is not None and id(frame.f_code) in _library_codes:
        frame = frame.f_back
    return frame and (id(frame.f_code), frame.f_lasti)


def is_in_a_loop(site: CallSite) -> bool:
    """Whether a loop lies around a site at any level of its stack. A launcher's or a sweep's loop counts too."""
    return any(line in loop for code_id, line in site for loop in _loops_of(code_id).values())


@functools.lru_cache(maxsize=256)
def share_a_loop(first: CallSite, second: CallSite) -> bool:
    """Whether one loop holds both sites, in the function where their stacks diverge."""
    divergence = _divergence_of(first, second)
    return divergence is not None and bool(_shared_loops(divergence))


@functools.lru_cache(maxsize=256)
def are_alternatives(first: CallSite, second: CallSite) -> bool:
    """Whether no iteration of their loop can reach both sites, as with the two branches of an ``if``."""
    divergence = _divergence_of(first, second)
    if divergence is None:
        return False
    return divergence.second not in _lines_after(divergence.first, divergence) and divergence.first not in _lines_after(
        divergence.second, divergence
    )


def _divergence_of(first: CallSite, second: CallSite) -> _Divergence | None:
    for (code_id, line), (other_code_id, other_line) in zip(first, second, strict=False):
        if code_id != other_code_id:
            return None
        if line != other_line:
            return _Divergence(code_id, line, other_line)
    return None


def _shared_loops(divergence: _Divergence) -> set[int]:
    """The backward jumps of the loops that hold both lines."""
    loops = _loops_of(divergence.code_id)
    return {jump for jump, lines in loops.items() if divergence.first in lines and divergence.second in lines}


def _lines_after(line: int, divergence: _Divergence) -> set[int | None]:
    """The lines that can run after `line`, before a loop around both sites begins its next iteration."""
    instructions, next_rounds = _instructions_of(divergence.code_id), _shared_loops(divergence)
    pending = [offset for offset, instruction in instructions.items() if instruction.line == line]
    reached = set(pending)
    while pending:
        offset = pending.pop()
        instruction = instructions[offset]
        for successor in (instruction.following, None if offset in next_rounds else instruction.target):
            if successor is not None and successor in instructions and successor not in reached:
                reached.add(successor)
                pending.append(successor)
    return {instructions[offset].line for offset in reached}


@functools.cache
def _loops_of(code_id: int) -> dict[int, range]:
    """The lines of the loop that each backward jump repeats, by its offset. Each branch may have a jump of its own."""
    instructions = _instructions_of(code_id)
    starts = {offset: jump.target for offset, jump in instructions.items() if jump.target and jump.target < offset}
    ends = {start: offset for offset, start in starts.items()}  # the last jump to each start
    loops = {}
    for jump, start in starts.items():
        lines = [other.line for offset, other in instructions.items() if start <= offset <= ends[start] and other.line]
        loops[jump] = range(min(lines, default=0), max(lines, default=0) + 1)
    return loops


@functools.cache
def _instructions_of(code_id: int) -> dict[int, _Instruction]:
    """A function's control flow without exceptions, by offset."""
    code = _codes[code_id]
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    listed = list(dis.get_instructions(code))
    instructions = {}
    for current, following in zip(listed, [*listed[1:], None], strict=True):
        jumps = (
            current.opcode in dis.hasjrel or current.opcode in dis.hasjabs
        ) and current.opname != _JUMP_OUT_OF_A_HANDLER
        falls_through = not current.opname.startswith(_NEVER_FALL_THROUGH)
        instructions[current.offset] = _Instruction(
            line=lines.get(current.offset),
            following=following.offset if following and falls_through else None,
            target=current.argval if jumps else None,
        )
    return instructions
