"""Guesses at what follows each sequence, while they are still being made."""

from collections.abc import Iterator
from collections.abc import Sequence as Listing
from operator import attrgetter

from ntransformer.decoding.sequence import Sequence
from ntransformer.decoding.step import Tree
from ntransformer.program.batch import MAX_PENALIZED, SamplingParams

Ranked = list[tuple[int, float]]
"""Tokens with their scores, on the scale of logits, from the best down."""


class Node:
    """A guessed token or, as a root, the last real one, which is still to be computed."""

    __slots__ = ("chance", "depth", "draw", "guesses", "number", "owner", "parent", "token")

    def __init__(self, owner: int, token: int, parent: "Node | None", chance: float) -> None:
        self.owner = owner
        """The index of its sequence."""
        self.token = token
        self.parent = parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.chance = chance
        """That the whole path to here is accepted."""
        self.draw: SamplingParams | None = None
        self.number: int | None = None
        """Once the draft has run it: its place in the draft's tree, or -1 for its chain's end."""
        self.guesses: Listing[tuple[int, float]] = ()
        """The draft's next tokens, each with its confidence."""


class Forest:
    """A tree for each sequence that is decoding. Their nodes compete for the same rows."""

    def __init__(self, sequences: list[Sequence], depths: list[int]) -> None:
        self.sequences = sequences
        self.depths = depths
        """The deepest that each tree may grow."""
        self.roots = [Node(i, each.tokens[-1], None, 1.0) for i, each in enumerate(sequences)]
        self.nodes: list[Node] = []
        self.children: dict[tuple[Node, int], Node] = {}
        self._lengths = [len(each.tokens) for each in sequences]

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

    def processed(self, node: Node, ranked: Ranked) -> Ranked:
        """Its would-be children, as the sequence's grammar and biases would leave them."""
        sequence = self.sequences[node.owner]
        if not sequence.request.processors:
            return ranked
        drawn, guessed = sequence.tokens[sequence.stats.prompt_tokens :], _path(node)
        for processor in sequence.request.processors:
            changes = processor.preview(drawn, guessed, [token for token, _ in ranked])
            changed = zip(ranked, changes, strict=True)
            ranked = [(token, score + by) for (token, score), by in changed if by > -float("inf")]
        return sorted(ranked, key=lambda each: -each[1])

    def tree(self, root: Node, nodes: list[Node], padding: int) -> Tree:
        """The likeliest path comes first, so that its KV seldom has to move."""
        below: dict[Node | None, list[Node]] = {}
        for node in reversed(nodes):
            below.setdefault(node.parent, []).append(node)
        order, stack = [], [root]
        while stack:
            order.append(node := stack.pop())
            stack += below.get(node, ())
        rows = {node: row for row, node in enumerate(order)}
        parents = [-1 if node.parent is None else rows[node.parent] for node in order]
        tokens = [node.token for node in order] + [root.token] * padding
        draws = [*map(self.draw, order), *[self.draw(root)] * padding]
        return Tree(tuple(tokens), (*parents, *[0] * padding), tuple(draws), len(nodes))

    def was_right(self) -> bool:
        """After the pass: whether the token drawn after a root had been guessed."""
        return any(pair in self.children for root in self.roots for pair in self.outcome(root))

    def outcome(self, root: Node) -> Iterator[tuple[Node, int]]:
        """After the pass: the nodes that proved right, each with the token drawn after it."""
        node: Node | None = root
        for token in self.sequences[root.owner].tokens[self._lengths[root.owner] :]:
            if node is None:
                return
            yield node, token
            node = self.children.get((node, token))


def _path(node: Node) -> list[int]:
    tokens = []
    while node.parent is not None:
        tokens.append(node.token)
        node = node.parent
    return tokens[::-1]
