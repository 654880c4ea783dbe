"""Guesses at what follows each sequence, and the batch that verifies them."""

from collections.abc import Sequence as Listing
from operator import attrgetter

from ntransformer.decoding.sequence import Sequence
from ntransformer.program.batch import MAX_PENALIZED, Batch, SamplingParams, Span


class Node:
    """A guessed token or, as a root, the last real one, whose KV is still to be written."""

    __slots__ = ("cell", "chance", "depth", "draw", "guesses", "owner", "parent", "row", "token")

    def __init__(self, owner: int, token: int, parent: "Node | None", chance: float) -> None:
        self.owner = owner
        """The index of its sequence."""
        self.token = token
        self.parent = parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.chance = chance
        """That the whole path to here is accepted."""
        self.draw: SamplingParams | None = None
        self.cell = -1
        """Once the draft has run it: where its KV lies, counted from the root's."""
        self.guesses: Listing[tuple[int, float]] = ()
        """The draft's next tokens, each with its confidence."""
        self.row = -1
        """Its place in its sequence's span, if it is verified."""


class Forest:
    """A tree for each sequence of a pass. Their nodes compete for the same rows."""

    def __init__(self, sequences: list[Sequence], depths: list[int]) -> None:
        self.sequences = sequences
        self.depths = depths
        """The deepest that each tree may grow."""
        self.roots = [Node(i, each.tokens[-1], None, 1.0) for i, each in enumerate(sequences)]
        self.nodes: list[Node] = []
        self.children: dict[tuple[Node, int], Node] = {}

    def add(self, parent: Node, token: int, chance: float) -> Node | None:
        """An end token gets no node, since nothing is drawn after it."""
        if token in self.sequences[parent.owner].request.end_tokens:
            return None
        node = self.children[parent, token] = Node(parent.owner, token, parent, chance)
        self.nodes.append(node)
        return node

    def ranking(self) -> list[Node]:
        """Likeliest first. The sort is stable, so any prefix holds its nodes' ancestors."""
        self.nodes.sort(key=attrgetter("chance"), reverse=True)
        return self.nodes

    def draw(self, node: Node) -> SamplingParams:
        """The very draw that plain decoding would make after this node's path."""
        if node.draw is None:
            sequence = self.sequences[node.owner]
            sampler, tokens = sequence.sampler, sequence.tokens
            recent = tokens[-MAX_PENALIZED:] + _path(node) if sampler.penalizes else []
            node.draw = sampler.draw(recent, len(tokens) + node.depth)
        return node.draw

    def batch(self, chosen: list[list[Node]]) -> Batch:
        """Each tree's likeliest path comes first, so that its KV seldom has to move."""
        spans: list[Span] = []
        draws: list[SamplingParams] = []
        for sequence, root, nodes in zip(self.sequences, self.roots, chosen, strict=True):
            below: dict[Node | None, list[Node]] = {}
            for node in reversed(nodes):
                below.setdefault(node.parent, []).append(node)
            tokens: list[int] = []
            parents: list[int] = []
            stack = [root]
            while stack:
                node = stack.pop()
                node.row = len(tokens)
                tokens.append(node.token)
                parents.append(-1 if node.parent is None else node.parent.row)
                draws.append(self.draw(node))
                stack += below.get(node, ())
            branches = tuple(parents) if len(below) < len(nodes) else None
            spans.append(Span(tuple(tokens), sequence.filled, sequence.pages, branches))
        return Batch(tuple(spans), tuple(range(len(draws))), tuple(draws))

    def follow(self, root: Node, drawn: list[int]) -> list[tuple[Node, int]]:
        """The verified nodes that the draws lead through, each with the token drawn after it."""
        path = [(root, drawn[0])]
        while (node := self.children.get(path[-1])) is not None and node.row >= 0:
            path.append((node, drawn[node.row]))
        return path


def gather(span: Span, cells: list[int]) -> list[tuple[int, int]]:
    """The moves that make a chain of a path, whose cells are counted from the span's start."""
    start = span.start
    return [
        (span.slot(start + cell), span.slot(start + depth))
        for depth, cell in enumerate(cells)
        if cell != depth
    ]


def _path(node: Node) -> list[int]:
    tokens = []
    while node.parent is not None:
        tokens.append(node.token)
        node = node.parent
    return tokens[::-1]
