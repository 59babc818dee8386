"""The reply syntax of InternVL and Intern-S1."""

from vlm.processors.syntax.types import Boxes, CallSyntax, JsonCall, ReplySyntax

_CALLS = CallSyntax(
    sign="<|action_start|>",
    opener="<|action_start|>",
    lead="<|plugin|>\n",
    call=JsonCall("parameters"),
    after_call="\n<|action_end|>",
    between="\n<|action_start|><|plugin|>\n",
)

INTERNVL = ReplySyntax(
    calls=(_CALLS,), boxes=Boxes("thousandths"), content_tokens="</?(ref|box|quad)>"
)
