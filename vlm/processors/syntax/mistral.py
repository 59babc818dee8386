"""The reply syntax of Mistral's models."""

import hashlib
import re

from vlm.processors.syntax.types import (
    Block,
    CallSyntax,
    JsonArguments,
    JsonCall,
    NamedCall,
    Render,
    ReplySyntax,
    Turn,
)

_NAMED_CALLS = CallSyntax(  # from Mistral Small 3.2 on
    sign="[ARGS]",
    opener="[TOOL_CALLS]",
    call=NamedCall("", "[ARGS]", JsonArguments(), before_id="[CALL_ID]"),
    between="[TOOL_CALLS]",
)
_LISTED_CALLS = CallSyntax(
    sign="[TOOL_CALLS]",
    opener="[TOOL_CALLS]",
    lead="[",
    call=JsonCall("arguments", id_key="id"),
    between=", ",
    end="]",
)


def _render(turns: list[Turn], render: Render, source: str) -> str:
    """The templates refuse a call's id unless it has nine letters and digits."""

    def shortened(turn: Turn) -> Turn:
        turn = dict(turn)
        if "tool_calls" in turn:
            turn["tool_calls"] = [call | {"id": _short(call["id"])} for call in turn["tool_calls"]]
        if "tool_call_id" in turn:
            turn["tool_call_id"] = _short(turn["tool_call_id"])
        return turn

    return render([*map(shortened, turns)])


def _short(call_id: str) -> str:
    if re.fullmatch("[a-zA-Z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


_THINKING = Block("[THINK]", "[/THINK]")  # of Magistral, and Ministral 3's reasoning models
MISTRAL = ReplySyntax(_THINKING, calls=(_NAMED_CALLS, _LISTED_CALLS), render=_render)
