"""What the loader builds."""

from collections.abc import Mapping
from dataclasses import dataclass

from vlm.encoders.block import Tower
from vlm.llm.decoder import Decoder
from vlm.llm.drafts import DraftHead


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    tower: Tower | None
    adapters: int  # how many are loaded
    tuned_towers: Mapping[int, Tower]  # by adapter, for those that change the tower
    draft_head: DraftHead | None
