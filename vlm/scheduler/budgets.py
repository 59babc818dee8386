"""The limits that the scheduler plans within. `vlm.runtime.sizing` chooses them at start-up."""

from dataclasses import dataclass

from vlm.scheduler.drafting import Speculation


@dataclass(frozen=True)
class Budgets:
    """Sizes of the pools, and of one step. Each pool's count includes its scratch block."""

    max_running: int
    pages: int  # of full attention
    page_size: int
    step_tokens: int
    encode_tokens: int  # new features in one step, though its first item may be of any size
    feature_tokens: int  # all features held
    speculation: Speculation | None = None
    smooth_tokens: int = 0  # the token cap of a step while a few replies stream; 0 is off
    window: int = 0  # tokens of the longest sliding window; 0 where no layer slides
    window_pages: int = 0
    state_slots: int = 0  # 0 where no layer is recurrent
    short_context: int = 0  # with LongRoPE, a longer sequence has other keys at every position
    reply_window: int = 0  # if not 0, a token sees the prompt and only so many tokens of the reply
    stages: int = 1  # of the pipeline; each can be working on another step
