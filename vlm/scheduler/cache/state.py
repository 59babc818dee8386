"""The slots of recurrent layers' state, and the snapshots that make it a prefix cache.

State cannot be cut back to an earlier token as pages can. So a prefix hit needs a snapshot, and
snapshots are kept at the last page boundary before each place where a later request may branch:

- the end of the last media span, for another question about the same picture;
- the end of the prompt, for a next turn whose template rewrites this reply;
- the end of the reply, for a next turn that keeps it;
- the end of a prefix that was found shared but had no snapshot, such as a system prompt;
- the place where a prefill was preempted.

Nothing is ever copied. The kernel writes a snapshot as it passes the place, or a sequence leaves
its slot behind as the snapshot and goes on in a new one.
"""

from dataclasses import dataclass, field

from vlm.scheduler.cache.radix import Node, SidePool
from vlm.scheduler.sequence import Sequence
from vlm.step import StateSlots

CHAT_SNAPSHOTS = 3  # those of one chat: after its picture, its prompt and its reply


@dataclass
class _Held:
    """One sequence's slots."""

    source: int | None  # where its next chunk starts from: `working`, a snapshot, or nothing
    working: int  # the slot that its next chunk overwrites
    branches: set[int]  # the lengths, within its prompt, at which to keep snapshots
    saved: list[tuple[int, int]] = field(default_factory=list)  # (length, slot), until committed
    reply_end: Node | None = None  # that of the latest snapshot which it made within its reply


class StateManager:
    """Gives each running sequence one slot. The rest hold snapshots, and the states of drafts."""

    def __init__(self, pool: SidePool, page_size: int) -> None:
        self.pool, self._page_size = pool, page_size
        self._held: dict[Sequence, _Held] = {}

    def can_resume(self, path: list[Node], count: int) -> bool:
        """Whether there is a snapshot at the end of the path's first `count` nodes."""
        return not count or path[count - 1] in self.pool.attached

    def can_admit(self, sequence: Sequence, path: list[Node], spare: int) -> bool:
        """Whether a slot is left beside the snapshot. State does not grow, so it needs no spare."""
        return sum(map(self.pool.is_idle, path[-1:])) < self.pool.available

    def admit(self, sequence: Sequence, path: list[Node]) -> None:
        """Hold the snapshot to start from, take a slot, and choose where to keep snapshots."""
        size = self._page_size
        snapshot = self.pool.hold(path[-1]) if path else None
        held = _Held(snapshot, self.pool.take(), sequence.branches(size))
        if snapshot is not None:
            held.saved.append((len(path) * size, snapshot))
        self._held[sequence] = held

    def spare_slots(self) -> int:
        """How many slots drafts may take. They never evict the latest chat's snapshots."""
        return max(self.pool.free, self.pool.available - CHAT_SNAPSHOTS)

    def slots(self, sequence: Sequence, end: int, drafts: int) -> StateSlots:
        """Choose the slots for the sequence's next chunk. Each draft needs one that is available.

        Snapshots are skipped where no slot is available.
        """
        held, start, pool = self._held[sequence], sequence.scheduled, self.pool
        source = held.source
        if source == held.working and self._keeps(sequence, start) and pool.available > drafts:
            held.saved.append((start, held.working))
            if held.reply_end:  # the new snapshot takes its place, so that no other is evicted
                pool.detach(held.reply_end)
            held.working = pool.take()
        if drafts:  # until it is known which are accepted, the state after each is kept
            lengths = [*range(start + 2, end + 1)]
        else:
            lengths = [n for n in sorted(held.branches) if start < n < end][: pool.available]
        saved = [(length, pool.take()) for length in lengths]
        held.saved += saved
        held.source = held.working
        return StateSlots(source, (*saved, (end - drafts, held.working)))

    def accept_drafts(self, sequence: Sequence, start: int) -> None:
        """Go on from the last accepted draft of the chunk that began at `start`."""
        held = self._held[sequence]
        states, held.saved = [*held.saved, (start + 1, held.working)], []
        for length, slot in states:
            if length == sequence.committed:
                held.source = held.working = slot
            elif length < sequence.committed and self._keeps(sequence, length):
                held.saved.append((length, slot))
            else:
                self.pool.release(slot)

    def commit(self, sequence: Sequence) -> None:
        """Move the snapshots that are now written into the prefix cache."""
        held = self._held[sequence]
        if not held.saved:
            return
        for length, slot in sorted(each for each in held.saved if each[0] <= sequence.committed):
            node = sequence.path[length // self._page_size - 1]
            if self.pool.attach(node, slot) and length not in held.branches:
                if held.reply_end:
                    self.pool.detach(held.reply_end)
                held.reply_end = node
            self.pool.release(slot)
        held.saved = [each for each in held.saved if each[0] > sequence.committed]

    def release(self, sequence: Sequence) -> None:
        """Give up all of the sequence's slots. A preempted prefill leaves a snapshot behind."""
        held = self._held.pop(sequence)
        preempted = not (sequence.decoding or sequence.finished) and held.source == held.working
        if preempted and sequence.scheduled == len(sequence.path) * self._page_size:
            self.pool.attach(sequence.path[-1], held.working)
        for slot in (held.working, *(slot for _, slot in held.saved)):
            self.pool.release(slot)

    def _keeps(self, sequence: Sequence, length: int) -> bool:
        """Whether to keep a snapshot here. Any page of a reply may turn out to be its last."""
        if length % self._page_size:
            return False
        return length > len(sequence.prompt) or length in self._held[sequence].branches
