"""The reply syntax of MiniCPM-V and MiniCPM-o."""

from dataclasses import replace

from vlm.processors.syntax.qwen import QWEN3_5
from vlm.processors.syntax.types import Boxes, ReplySyntax

MINICPM = ReplySyntax(boxes=Boxes("thousandths"), content_tokens="</?(ref|box|quad|point)>")
MINICPM_4_6 = replace(QWEN3_5, content_tokens=MINICPM.content_tokens)
