"""The prefix cache: a radix tree of KV pages, and the pools whose blocks hang on its nodes."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable

from msgspec import Struct

from vlm.step import SCRATCH_PAGE

_ROOT = bytes(8)  # the id that first pages link to


class Node(Struct, eq=False, gc=False):
    """One full page. The path from the root spells the keys of every token up to its end.

    It refers to no other node, so the garbage collector can skip it. Walking a full cache would
    stall every stream for 70 ms or more.
    """

    page: int
    id: bytes  # never reused, unlike a page
    link: bytes  # its parent's id, and then its edge: the keys of this page's tokens
    pins: int = 0  # running sequences whose path goes through it


class RadixTree:
    """Owns the pages of full attention. Each is free, private to one sequence, or in the tree.

    Sequences pin whole paths and unpin them from the leaf up. So a node always turns idle after
    its children, and the oldest idle node is a leaf that can be evicted at once.
    """

    def __init__(self, pages: int) -> None:
        self.capacity = pages - 1
        self.side_pools: list[SidePool] = []
        self._free = [page for page in reversed(range(pages)) if page != SCRATCH_PAGE]
        self._nodes: dict[bytes, Node] = {}  # by link
        self._ids = (number.to_bytes(len(_ROOT)) for number in itertools.count(1))
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        """The number of pages that are free, or only cached."""
        return len(self._free) + len(self._idle)

    def take(self, count: int) -> list[int]:
        """Allocate private pages, evicting the least recently used. Check `available` first."""
        while len(self._free) < count:
            leaf, _ = self._idle.popitem(last=False)
            del self._nodes[leaf.link]
            self._free.append(leaf.page)
            for pool in self.side_pools:
                pool.detach(leaf)
        return [self._free.pop() for _ in range(count)]

    def match(self, edges: Iterable[bytes]) -> list[Node]:
        """Find the longest path that the tree holds. It is not pinned yet."""
        path, parent = [], _ROOT
        for edge in edges:
            node = self._nodes.get(parent + edge)
            if node is None:
                break
            path.append(node)
            parent = node.id
        return path

    def pin(self, path: list[Node]) -> None:
        """Keep these nodes from being evicted."""
        for node in path:
            node.pins += 1
            self._idle.pop(node, None)

    def share(self, path: list[Node], edge: bytes, page: int) -> int:
        """Move a full private page into the tree, extending the pinned `path`.

        Returns the page to use from now on: another sequence may have got there first. A step
        in flight may still read the spare, which is safe because steps run in order.
        """
        link = (path[-1].id if path else _ROOT) + edge
        node = self._nodes.get(link)
        if node is None:
            node = self._nodes[link] = Node(page, next(self._ids), link)
        else:
            self._free.append(page)
        self.pin([node])
        path.append(node)
        return node.page

    def release(self, path: list[Node], private: list[int]) -> None:
        """Unpin a sequence's path, which stays cached, and free its private pages."""
        self._free += private
        for node in reversed(path):
            node.pins -= 1
            if not node.pins:
                self._idle[node] = None


class SidePool:
    """The blocks of another cache group: window pages, or slots of recurrent state.

    A block is cached by attaching it to the node whose tokens it was computed from. Unlike full
    pages, such blocks are evicted in any order, so a node may have lost its block.
    """

    def __init__(self, blocks: int, tree: RadixTree) -> None:
        tree.side_pools.append(self)
        self.capacity = blocks - 1
        self.attached: dict[Node, int] = {}
        self._nodes: dict[int, Node] = {}  # the inverse of `attached`
        self._holders: Counter[int] = Counter()
        self._free = [block for block in reversed(range(blocks)) if block != SCRATCH_PAGE]
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._unlikely: OrderedDict[int, None] = OrderedDict()  # among the idle; see `release`

    @property
    def available(self) -> int:
        """The number of blocks that are free, or only cached."""
        return len(self._free) + len(self._idle)

    @property
    def free(self) -> int:
        """The number of blocks that can be taken without evicting any."""
        return len(self._free)

    def is_idle(self, node: Node) -> bool:
        """Whether the node's block counts as available, until somebody holds it."""
        return self.attached[node] in self._idle

    def take(self) -> int:
        """Allocate a block, evicting the least recently used. Check `available` first."""
        if not self._free:
            crowded = 2 * len(self._unlikely) > len(self._idle)
            self.detach(self._nodes[next(iter(self._unlikely if crowded else self._idle))])
        block = self._free.pop()
        self._holders[block] = 1
        return block

    def hold(self, node: Node) -> int:
        """Return the node's block, which stays until it is released."""
        block = self.attached[node]
        self._holders[block] += 1
        self._idle.pop(block, None)
        self._unlikely.pop(block, None)
        return block

    def release(self, block: int, likely: bool = True) -> None:
        """Undo one `take` or `hold`.

        Blocks that a hit is not `likely` to need evict each other once they are half of the idle.
        """
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._nodes:
            self._idle[block] = None
            if not likely:
                self._unlikely[block] = None
        else:
            self._free.append(block)

    def attach(self, node: Node, block: int) -> bool:
        """Cache a held block. Returns False if the node has one already."""
        if node in self.attached:
            return False
        self.attached[node], self._nodes[block] = block, node
        return True

    def detach(self, node: Node) -> None:
        """Stop caching the node's block, if it has one. Those who hold it keep it."""
        if (block := self.attached.pop(node, None)) is None:
            return
        del self._nodes[block]
        if block in self._idle:
            del self._idle[block]
            self._unlikely.pop(block, None)
            self._free.append(block)
