"""The reply syntax of Llama 3.1 to 3.3, and of Llama 4.

They write calls as JSON or as a Python list, mostly with no opener. Some templates ask for the
one, and some for the other.
"""

from dataclasses import replace

from vlm.processors.syntax.types import (
    CallSyntax,
    JsonCall,
    NamedCall,
    PythonArguments,
    ReplySyntax,
)

_JSON = CallSyntax(sign="ipython", opener="<|python_tag|>", call=JsonCall("parameters"), bare=True)
_PYTHON = CallSyntax(
    sign="[func_name1(",
    opener="<|python_tag|>",
    lead="[",
    call=NamedCall("", "(", PythonArguments()),
    after_call=")",
    between=", ",
    end="]",
    bare=True,
)
_START, _END = "<|python_start|>", "<|python_end|>"

LLAMA = ReplySyntax(calls=(_PYTHON, _JSON))
LLAMA4 = ReplySyntax(
    calls=(
        replace(_PYTHON, opener=_START, closer=_END),
        replace(_JSON, opener=_START + _END),  # as the template that asks for JSON writes it
        replace(_JSON, opener=_START, closer=_END),
    )
)
