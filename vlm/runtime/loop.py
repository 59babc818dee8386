"""The one loop. While the device runs a step, the host plans and launches the next."""

from collections import deque
from collections.abc import Callable

from vlm.runtime.failures import why_failed
from vlm.runtime.lockstep import Rounds
from vlm.runtime.ranks import Followers
from vlm.runtime.runner import Runner
from vlm.runtime.sampler import Sampled
from vlm.scheduler.scheduler import Scheduler
from vlm.step import Progress, StepPlan

# Rows times layers of an encoder between two decode steps: 10 to 20 ms on a large card.
_ENCODER_WORK = 120_000


class Loop:
    """Joins the scheduler to the runner, with at most two steps on this device.

    In a pipeline this is the last stage. It plans ahead, so that each earlier stage has a step too.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        report: Callable[[list[Progress]], None],
        followers: Followers | None = None,
        rounds: Rounds | None = None,
    ) -> None:
        self.scheduler, self.runner, self._report = scheduler, runner, report
        self._followers, self._rounds = followers, rounds
        self._planned: deque[StepPlan] = deque()  # on their way through the earlier stages
        self._in_flight: tuple[StepPlan, Sampled] | None = None

    def turn(self, decodes_only: bool = False) -> bool:
        """Launch a step, or commit one, or both. False if there was nothing to do."""
        if self._in_flight and self._in_flight[1].download.ready():
            self._commit()
        planned, stages = self._planned, self.scheduler.budgets.stages
        while len(planned) < stages and (plan := self._plan(decodes_only)):
            planned.append(plan)
        if not planned:
            return self._commit() or bool(self._rounds and not self._rounds.resting)
        plan = planned.popleft()
        try:
            if plan.encode and not plan.chunks:
                self._encode_between_steps(plan)
                return True
            logits = self.runner.forward(plan)
            # The device now has work queued, so the host can afford to wait for the last step.
            # Sampling thus always knows every token before its own.
            self._commit()
            if plan.decodes or plan.prefills:
                sampled = self.runner.sample(plan, logits)
                self.runner.finish()
                self._in_flight = plan, sampled
        except Exception as error:
            if self._followers or self._rounds:  # other ranks are in the middle of the step
                raise
            self._fail(plan, error)
        return True

    def _plan(self, decodes_only: bool) -> StepPlan | None:
        """Plan a step, and have any other ranks that it needs start on it."""
        scheduler = self.scheduler
        plan = scheduler.plan(decodes_only)
        if self._rounds:
            if plan is None and self._commit():  # rather than sit out a round
                plan = scheduler.plan()
            plan = self._rounds.agree(plan, bool(scheduler.running or scheduler.waiting))
        if plan and self._followers:
            self._followers.lead(plan, self.runner.features)
        return plan

    def _encode_between_steps(self, plan: StepPlan) -> None:
        """Run a large encoder call a few layers at a time, so that streams keep flowing."""
        work = 0

        def before_layer(rows: int) -> None:
            nonlocal work
            if work + rows > _ENCODER_WORK:
                work = 0
                self.turn(decodes_only=True)
            work += rows

        self.runner.features.forget(plan.evict)
        with self.runner.backend.pausing(before_layer):
            self.runner.features.encode(plan.encode)

    def _commit(self) -> bool:
        if self._in_flight is None:
            return False
        (plan, sampled), self._in_flight = self._in_flight, None
        result = sampled.wait()
        if plan.encode and self._followers and not self.runner.is_first:
            result.unencoded.update(self._followers.unencoded())
        elif plan.encode:
            result.unencoded.update(self.runner.features.failures(plan.encode))
        if progress := self.scheduler.commit(plan, result):
            self._report(progress)
        return True

    def _fail(self, plan: StepPlan, error: Exception) -> None:
        """Hand a failed step back to the scheduler. If the device is lost, so is the worker."""
        self.runner.backend.synchronize()
        self._commit()
        reason = why_failed(error)
        self.runner.features.forget(item.digest for item in plan.encode)
        self._report(self.scheduler.fail(plan, reason))
