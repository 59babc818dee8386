"""What a recipe builds."""

from dataclasses import dataclass

from vlm.encoders.block import Tower
from vlm.llm.decoder import Decoder


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    tower: Tower | None
