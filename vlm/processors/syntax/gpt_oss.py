"""The reply syntax of GPT-OSS, which OpenAI calls harmony."""

from collections.abc import Iterator

from vlm.errors import InvalidInput
from vlm.processors.syntax.types import (
    Block,
    CallSyntax,
    Channels,
    JsonArguments,
    NamedCall,
    Render,
    ReplySyntax,
    Turn,
)

_CHANNELS = Channels(
    start="<|start|>assistant",
    before_name="<|channel|>",
    before_text="<|message|>",
    end="<|end|>",
    thinking="analysis",
    remarks="commentary",
    answer="final",
    before_recipient="to=",
    before_function="functions.",
)
# As the model writes a call. Its template puts the recipient first, which is read too.
_CALLS = CallSyntax(
    sign="<|call|>",
    opener="<|channel|>commentary to=functions.",
    call=NamedCall("", " <|constrain|>json<|message|>", JsonArguments()),
)


def _render(turns: list[Turn], render: Render, source: str) -> str:
    """The template writes only a message's first call, and gives any result to the latest call."""
    return render([*_a_call_at_a_time(turns)] if _CALLS.sign in source else turns)


def _a_call_at_a_time(turns: list[Turn]) -> Iterator[Turn]:
    """Each call becomes a message of its own, which its result follows."""
    left = turns[::-1]
    while left:
        turn = left.pop()
        if not (calls := turn.get("tool_calls")):
            yield turn
            continue
        results = []
        while left and left[-1]["role"] == "tool":
            results.append(left.pop())
        # The template has one place for what came before a call, and shows it as thinking.
        before = "\n\n".join(filter(None, [turn.get("reasoning_content"), turn["content"]]))
        for call in calls:
            yield {"role": "assistant", "content": before, "tool_calls": [call]}
            own = [x for x in results if len(calls) == 1 or x.get("tool_call_id") == call["id"]]
            yield from own
            before, results = "", [x for x in results if x not in own]
        if results:
            problem = "a tool's message has a tool_call_id that none of the calls before it has"
            raise InvalidInput(problem, "messages")


GPT_OSS = ReplySyntax(
    thinking=Block(_CHANNELS.header(_CHANNELS.thinking), _CHANNELS.between),
    thinks=True,
    efforts={"minimal": "low", "low": "low", "medium": "medium"}
    | dict.fromkeys(["high", "xhigh", "max"], "high"),
    calls=(_CALLS,),
    channels=_CHANNELS,
    function_defaults={"description": ""},
    render=_render,
)
