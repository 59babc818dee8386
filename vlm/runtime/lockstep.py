"""Keeps data-parallel groups that share their experts in step.

Before each step their leaders vote. If any has a step, all run one, padded to the same number of
rows. After a round in which none has a request, they all rest, until one gets a request and has the
front wake the others for the next round.
"""

from collections.abc import Callable

from msgspec.structs import replace

from vlm.backends.group import Group
from vlm.step import Lockstep, StepPlan
from vlm.wire import Wake


class Rounds:
    """One leader's part in the votes."""

    def __init__(
        self, leaders: Group, tell_front: Callable[[Wake], None], woken_for: Callable[[], int]
    ) -> None:
        """`woken_for` gives the latest round that another leader has called."""
        self._leaders, self._tell_front, self._woken_for = leaders, tell_front, woken_for
        self._round = 0  # the last that was held
        self.resting = True

    def agree(self, plan: StepPlan | None, has_requests: bool) -> StepPlan | None:
        """Return the step that this group must run: its own, an idle one, or none."""
        if self.resting and self._woken_for() <= self._round:
            if not has_requests:
                return None
            self._tell_front(Wake(self._round + 1))
        self._round += 1
        plan = plan or StepPlan([], [], [], [])
        votes = self._leaders.poll([plan.rows, len(plan.prefills), has_requests])
        rows, prefills, requests = map(max, zip(*votes, strict=True))
        self.resting = not requests
        return replace(plan, lockstep=Lockstep(rows, prefills > 0)) if rows else None
