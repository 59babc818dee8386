"""The reply syntax of MiniCPM-V up to 4.5, and of MiniCPM-o."""

from vlm.processors.syntax.types import Boxes, ReplySyntax

MINICPM = ReplySyntax(boxes=Boxes("thousandths"), content_tokens="</?(ref|box|quad|point)>")
