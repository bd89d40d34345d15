"""Places in the user's program, and the loops and branches that they lie in."""

import dis
import functools
from types import CodeType, FrameType
from typing import NamedTuple

# A code object's id and a line in it, for each frame from the outermost. Hashing the code objects would be slow.
CallSite = tuple[tuple[int, int], ...]

_LIBRARIES = ("torch.", "lightning_gpuprof.")
_OUT_OF_A_HANDLER = "JUMP_BACKWARD_NO_INTERRUPT"  # exception handlers lie at a function's end, and jump back
_NEVER_GO_ON = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE")
_codes: dict[int, CodeType] = {}  # of all frames so far; kept, so that no other gets their ids
_of_libraries: set[int] = set()


class _Divergence(NamedTuple):
    """The function in which the ways to two sites part, and the line of each there."""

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
    """Where a call comes from. Frames of torch and of ours are left out, as hooks and patches change them."""
    places = []
    while frame is not None:
        code_id = id(frame.f_code)
        if code_id not in _codes:
            _codes[code_id] = frame.f_code
            if not is_of_the_user(frame):
                _of_libraries.add(code_id)
        if code_id not in _of_libraries:
            places.append((code_id, frame.f_lineno or 0))
        frame = frame.f_back
    places.reverse()
    return tuple(places)


def line_of(frame: FrameType | None) -> tuple[int, int] | None:
    """A cheap stand-in for the site of a call that has had one: its innermost place."""
    while frame is not None and id(frame.f_code) in _of_libraries:
        frame = frame.f_back
    return frame and (id(frame.f_code), frame.f_lasti)


def is_in_a_loop(site: CallSite) -> bool:
    return any(line in loop for code_id, line in site for loop in _loops_of(code_id).values())


@functools.lru_cache(maxsize=256)
def share_a_loop(first: CallSite, second: CallSite) -> bool:
    """Whether one loop holds both, in the function where their ways part."""
    fork = _fork_of(first, second)
    return fork is not None and bool(_shared_loops(fork))


@functools.lru_cache(maxsize=256)
def are_alternatives(first: CallSite, second: CallSite) -> bool:
    """Whether no round of their loop can pass both, as with the two arms of an ``if``."""
    fork = _fork_of(first, second)
    if fork is None:
        return False
    return fork.second not in _lines_after(fork.first, fork) and fork.first not in _lines_after(fork.second, fork)


def _fork_of(first: CallSite, second: CallSite) -> _Divergence | None:
    for (code_id, line), (other_code_id, other_line) in zip(first, second, strict=False):
        if code_id != other_code_id:
            return None
        if line != other_line:
            return _Divergence(code_id, line, other_line)
    return None


def _shared_loops(fork: _Divergence) -> set[int]:
    loops = _loops_of(fork.code_id)
    return {jump for jump, lines in loops.items() if fork.first in lines and fork.second in lines}


def _lines_after(line: int, fork: _Divergence) -> set[int | None]:
    """Those that can run after `line`, until a loop around the whole fork comes round."""
    instructions, next_rounds = _instructions_of(fork.code_id), _shared_loops(fork)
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
        jumps = (current.opcode in dis.hasjrel or current.opcode in dis.hasjabs) and current.opname != _OUT_OF_A_HANDLER
        goes_on = not current.opname.startswith(_NEVER_GO_ON)
        instructions[current.offset] = _Instruction(
            line=lines.get(current.offset),
            following=following.offset if following and goes_on else None,
            target=current.argval if jumps else None,
        )
    return instructions
