"""Finding the same layer in several runs, whatever was wrapped around it or renamed.

Nothing here knows a library's names. Module trees are laid over each other so that the most modules agree, and a
level that only one of them has is taken for a wrapper.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from lightning_gpuprof.analysis.totals.rollup import add_rows
from lightning_gpuprof.schema.summary import LayerRow, Summary

_SAME_TYPE, _SAME_NAME, _SAME_USE = 0.6, 0.3, 0.1  # what two modules that match can score
_WRAPPER_COST = 0.01  # of two equally good matches, the one with fewer wrappers wins
_MAX_GUESSES = 2500  # pairs of differently named siblings to try
_MAX_DEPTH = 60  # the rest of a deeper name is one part, which bounds the recursion
_MAX_MATCHES = 50_000  # only unrelated models need more; beyond it, modules match by name or exact likeness alone


@dataclass(eq=False)
class _ModuleNode:
    """A module in one run's tree. Its children are keyed by the last part of their names."""

    name: str
    type: str | None = None
    ran: bool = False
    children: dict[str, "_ModuleNode"] = field(default_factory=dict)
    size: int = 1  # the modules in its subtree
    shape: int = 0  # equal for subtrees that are alike, so that a model's repeated blocks are matched once

    @property
    def segment(self) -> str:
        return self.name.rpartition(".")[2]


class _TreeMatch(NamedTuple):
    """How well two subtrees agree, and how their children are paired for that."""

    score: float
    pairs: Sequence[tuple[str, str]] = ()  # the children that meet
    inside: tuple[str | None, str | None] = (None, None)  # or, on one side, the child that the module only wraps


def align(summaries: Sequence[Summary]) -> list[Summary]:
    """Each run with its layers under the names and types of the first run that has modules.

    Every run keeps its totals. Where one run has a single module and another a subtree, as with a LoRA layer, the
    subtree becomes one row. A trace without modules has all its work in one row, which matches nothing and is dropped.
    """
    runs = [run.layers if any(row.type for row in run.layers) else [] for run in summaries]
    shapes: dict[object, int] = {}
    trees = [_tree(rows, shapes) for rows in runs]
    first = next((index for index, rows in enumerate(runs) if rows), 0)
    matcher = _TreeMatcher()
    renames = [matcher.rename(trees[first], tree) if rows else {} for rows, tree in zip(runs, trees, strict=True)]
    groups: list[dict[str, list[LayerRow]]] = []
    for rows, names in zip(runs, renames, strict=True):
        groups.append({})
        for row in rows:
            name = row.name if row.type is None else matcher.folded(names.get(row.name, row.name))
            groups[-1].setdefault(name, []).append(row)
    types: dict[str, str | None] = {}
    for group in groups:
        for name, rows in group.items():
            types.setdefault(name, rows[0].type)
    return [_regrouped(summary, group, types) for summary, group in zip(summaries, groups, strict=True)]


def _regrouped(summary: Summary, groups: dict[str, list[LayerRow]], types: dict[str, str | None]) -> Summary:
    """The summary with its layers under their new names. `groups` holds the rows that take each new name."""
    new_names = {row.name: name for name, rows in groups.items() for row in rows}
    return replace(
        summary,
        layers=[_as_one(name, types[name], rows) for name, rows in groups.items()],
        fused=[replace(entry, layers=[new_names.get(name, name) for name in entry.layers]) for entry in summary.fused],
        findings=[replace(it, layer=None if it.layer is None else new_names.get(it.layer)) for it in summary.findings],
    )


def _as_one(name: str, module_type: str | None, rows: list[LayerRow]) -> LayerRow:
    if len(rows) == 1:
        return replace(rows[0], name=name, type=module_type)
    return add_rows(name, module_type, max(row.calls for row in rows), rows)


def _tree(rows: Sequence[LayerRow], shapes: dict[object, int]) -> _ModuleNode:
    """Builds a run's tree. `shapes` numbers the distinct subtrees, and is shared by all runs."""
    root = _ModuleNode("")
    for row in rows:
        if row.type is not None:
            node = root
            for segment in row.name.split(".", _MAX_DEPTH) if row.name else ():
                if segment not in node.children:
                    node.children[segment] = _ModuleNode(_join(node.name, segment))
                node = node.children[segment]
            node.type, node.ran = row.type, row.calls > 0
    for node in reversed(list(_walk(root))):
        node.children = dict(_renumbered(node.children))
        node.size += sum(child.size for child in node.children.values())
        key = (node.type, node.ran, *((segment, child.shape) for segment, child in node.children.items()))
        node.shape = shapes.setdefault(key, len(shapes))
    return root


def _renumbered(children: dict[str, _ModuleNode]) -> Iterator[tuple[str, _ModuleNode]]:
    """Numbers a trace's modules among their siblings.

    A trace numbers a class's modules across the whole model (``Linear_7``), so one that is added shifts all that
    follow.
    """
    seen: Counter[str] = Counter()
    for segment, child in children.items():
        kind, _, number = segment.rpartition("_")
        seen[kind] += 1
        yield f"{kind}.{seen[kind]}" if kind == child.type and number.isdecimal() else segment, child


def _walk(node: _ModuleNode) -> Iterator[_ModuleNode]:
    yield node
    for child in node.children.values():
        yield from _walk(child)


def _join(parent: str, segment: str) -> str:
    return f"{parent}.{segment}" if parent else segment


class _TreeMatcher:
    """Lays each run's tree over the reference's, so that the most modules agree."""

    def __init__(self) -> None:
        self._matches: dict[tuple[int, int], _TreeMatch] = {}
        self._undivided: set[str] = set()  # the reference's modules that are a single module in some run

    def rename(self, reference: _ModuleNode, tree: _ModuleNode) -> dict[str, str]:
        """The name in `reference` of each module of `tree`."""
        names: dict[str, str] = {}

        def add(node: _ModuleNode, name: str) -> None:
            names[node.name] = name
            for child in node.children.values():
                add(child, _join(name, child.segment))

        def meet(ours: _ModuleNode, theirs: _ModuleNode) -> None:
            match = self._match(ours, theirs)
            if match.inside[0] is not None:
                return meet(ours.children[match.inside[0]], theirs)
            names[theirs.name] = ours.name
            if not (ours.children and theirs.children):
                self._undivided.add(ours.name)
            partners = {right: ours.children[left] for left, right in match.pairs}
            if match.inside[1] is not None:
                partners[match.inside[1]] = ours
            taken = {child.segment for child in ours.children.values()}
            for segment, child in theirs.children.items():
                if segment in partners:
                    meet(partners[segment], child)
                else:
                    own = f"{child.segment} (added)" if child.segment in taken else child.segment
                    add(child, _join(ours.name, own))

        self._matches.clear()
        meet(reference, tree)
        return names

    def folded(self, name: str) -> str:
        """The row that a module goes into: its own, or that of an ancestor which some run has undivided."""
        segments = name.split(".")
        prefixes = (".".join(segments[:count]) for count in range(len(segments)))
        return next((prefix for prefix in prefixes if prefix in self._undivided), name)

    def _match(self, ours: _ModuleNode, theirs: _ModuleNode) -> _TreeMatch:
        """The best match of two subtrees. It is cached by their shapes, as a model's blocks repeat."""
        key = (ours.shape, theirs.shape)
        if key not in self._matches:
            level = self._as_same_module(ours, theirs)
            self._matches[key] = level if ours.shape == theirs.shape else self._unwrapped(ours, theirs, level)
        return self._matches[key]

    def _unwrapped(self, ours: _ModuleNode, theirs: _ModuleNode, best: _TreeMatch) -> _TreeMatch:
        """`best`, or a better match in which one of the two is only a wrapper around a child."""
        options: list[tuple[_ModuleNode, _ModuleNode, tuple[str | None, str | None]]] = [
            *((child, theirs, (segment, None)) for segment, child in ours.children.items()),
            *((ours, child, (None, segment)) for segment, child in theirs.children.items()),
        ]
        for left, right, inside in sorted(options, key=lambda option: -min(option[0].size, option[1].size)):
            can_win = min(left.size, right.size) > best.score
            if left.children and right.children and can_win and self._may_search():
                score = self._match(left, right).score - _WRAPPER_COST
                if score > best.score:
                    best = _TreeMatch(score, inside=inside)
        return best

    def _may_search(self) -> bool:
        return len(self._matches) < _MAX_MATCHES

    def _as_same_module(self, ours: _ModuleNode, theirs: _ModuleNode) -> _TreeMatch:
        """Scores the two as the same module. Each module that matches another scores at most 1."""
        score = _SAME_TYPE if ours.type == theirs.type else 0.0
        if ours.ran == theirs.ran:
            score += _SAME_USE
        pairs = self._pair(ours.children, theirs.children)
        for left, right in pairs:
            for_the_name = _SAME_NAME if left == right else 0
            score += self._match(ours.children[left], theirs.children[right]).score + for_the_name
        return _TreeMatch(score, pairs)

    def _pair(self, ours: dict[str, _ModuleNode], theirs: dict[str, _ModuleNode]) -> list[tuple[str, str]]:
        """Pairs two modules' children: first by name, then by exact likeness, and then by their best scores."""
        lefts, rights, pairs = dict(ours), dict(theirs), []

        def take(left: str, right: str) -> None:
            if left in lefts and right in rights:
                pairs.append((left, right))
                del lefts[left], rights[right]

        shifted = len(ours) != len(theirs)  # a module put into a Sequential renumbers those after it
        for segment in ours:
            if not (shifted and segment.isdecimal()):
                take(segment, segment)
        alike: dict[int, list[str]] = {}
        for segment, node in reversed(rights.items()):
            alike.setdefault(node.shape, []).append(segment)
        for segment, node in list(lefts.items()):
            if alike.get(node.shape):
                take(segment, alike[node.shape].pop())
        for segment in list(lefts):
            take(segment, segment)
        if len(lefts) * len(rights) <= _MAX_GUESSES:
            guesses = [
                (score, left, right)
                for left, one in lefts.items()
                for right, other in rights.items()
                if ((one.children and other.children) or one.type == other.type) and self._may_search()
                if (score := self._match(one, other).score) >= min(one.size, other.size) / 2
            ]
            for _, left, right in sorted(guesses, key=lambda guess: -guess[0]):
                take(left, right)
        return pairs
