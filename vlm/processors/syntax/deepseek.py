"""The reply syntax of DeepSeek's families, and of Unlimited-OCR."""

import re
from dataclasses import replace

from vlm.inputs import NgramBan
from vlm.processors.syntax.types import Boxes, PageSyntax, Render, ReplySyntax, Turn

DEEPSEEK_V3 = ReplySyntax(thinks=True)
DEEPSEEK_OCR = ReplySyntax(
    boxes=Boxes("thousandths", label_opener="<|ref|>"),
    content_tokens=r"</?t[dr]>|<\|(/?ref|/?det|grounding)\|>",
    pages=PageSyntax("<|grounding|>Convert the document to markdown.", "regions"),
    ngram_ban=lambda encode: NgramBan(30, 90, spared=tuple(encode("<td></td>"))),
)


def _render(turns: list[Turn], render: Render, source: str) -> str:
    """Its clients start the task with `<image>`, to say where the pictures go. They do go there."""

    def cleaned(parts: list[dict[str, str]]) -> list[dict[str, str]]:
        if not any(part["type"] == "image" for part in parts):
            return parts
        # A caller's text has a mark after its "<", which keeps it from being a control token.
        return [
            part | {"text": re.sub(r"^<\W?image>", "", part["text"])} if "text" in part else part
            for part in parts
        ]

    return render(
        [
            x if isinstance(x["content"], str) else x | {"content": cleaned(x["content"])}
            for x in turns
        ]
    )


UNLIMITED_OCR = replace(
    DEEPSEEK_OCR,
    pages=PageSyntax("document parsing.", "regions"),
    ngram_ban=lambda encode: NgramBan(35, 128),
    render=_render,
)
