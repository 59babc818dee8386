"""The pages of the KV pool, and the radix tree that lets sequences share them."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from vlm.step import SCRATCH_PAGE


@dataclass(slots=True, eq=False)
class Node:
    """One full page. The path from the root spells the keys of every token up to its end."""

    page: int
    parent: "Node | None"
    edge: bytes
    pins: int = 0
    children: dict[bytes, "Node"] = field(default_factory=dict)


class PagePool:
    """A page is free, or private to one sequence, or in the tree.

    Sequences pin whole paths and unpin them from the leaf up. So a node always turns idle after
    its children, and the oldest idle node is a leaf that can be evicted at once.
    """

    def __init__(self, pages: int) -> None:
        self.capacity = pages - 1
        self._free = [page for page in reversed(range(pages)) if page != SCRATCH_PAGE]
        self._root = Node(SCRATCH_PAGE, None, b"")
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self, count: int) -> list[int]:
        """Private pages, evicting the least recently used if need be. Check `available` first."""
        while len(self._free) < count:
            leaf, _ = self._idle.popitem(last=False)
            assert leaf.parent is not None and not leaf.children
            del leaf.parent.children[leaf.edge]
            self._free.append(leaf.page)
        return [self._free.pop() for _ in range(count)]

    def match(self, edges: Iterable[bytes]) -> list[Node]:
        """The longest path that the tree holds. It is not pinned yet."""
        path, node = [], self._root
        for edge in edges:
            child = node.children.get(edge)
            if child is None:
                break
            path.append(node := child)
        return path

    def pin(self, path: list[Node]) -> None:
        for node in path:
            node.pins += 1
            self._idle.pop(node, None)

    def share(self, path: list[Node], edge: bytes, page: int) -> int:
        """Moves a full private page into the tree, extending the pinned `path`.

        Returns the page to use from now on: another sequence may have got there first. A step
        in flight may still read the spare, which is safe because steps run in order.
        """
        parent = path[-1] if path else self._root
        node = parent.children.get(edge)
        if node is None:
            node = parent.children[edge] = Node(page, parent, edge)
        else:
            self._free.append(page)
        self.pin([node])
        path.append(node)
        return node.page

    def release(self, path: list[Node], private: list[int]) -> None:
        self._free += private
        for node in reversed(path):
            node.pins -= 1
            if not node.pins:
                self._idle[node] = None
