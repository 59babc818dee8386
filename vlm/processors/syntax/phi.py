"""The reply syntax of Phi-4-multimodal."""

from vlm.processors.syntax.types import CallSyntax, JsonCall, ReplySyntax

_CALLS = CallSyntax(
    sign="<|tool_call|>",
    opener="<|tool_call|>",
    lead="[",
    call=JsonCall("arguments"),
    between=", ",
    end="]<|/tool_call|>",
)

PHI4 = ReplySyntax(calls=(_CALLS,))
