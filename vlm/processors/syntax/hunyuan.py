"""The reply syntax of Hunyuan's text models."""

from vlm.processors.syntax.types import CallSyntax, JsonCall, ReplySyntax

_CALLS = CallSyntax(
    sign="<tool_calls>",
    opener="<tool_calls>",
    lead="[",
    call=JsonCall("arguments"),
    between=", ",
    end="]</tool_calls>",
)

HUNYUAN = ReplySyntax(spells_answer=True, calls=(_CALLS,))
