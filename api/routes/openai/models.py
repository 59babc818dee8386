"""GET /v1/models and /v1/models/{id}."""

import time
from datetime import UTC, datetime

from fastapi import Request, Response

from vlm.engine.adapters import adapter_number
from vlm.engine.engine import Engine, ModelInfo
from vlm_api.server.body import Json
from vlm_api.server.errors import json_response, speaks_anthropic

_STARTED = int(time.time())


async def models(engine: Engine, request: Request) -> Response:
    """Lists the base model under each of its names, then each adapter."""
    cards = _cards(engine.info, request)
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_response({"object": "list", "data": cards} | page)


async def model(engine: Engine, request: Request) -> Response:
    """Describes the base model or one adapter."""
    cards = _cards(engine.info, request)
    number = adapter_number([card["id"] for card in cards], request.path_params["model"])
    return json_response(cards[number])


def _cards(info: ModelInfo, request: Request) -> list[Json]:
    served, *adapters = info.names
    base = {
        "id": served,
        "root": served,  # the same for each of a model's names
        "parent": None,
        "object": "model",
        "created": _STARTED,
        "owned_by": "vlm",
        "max_model_len": info.max_model_len,
        "modalities": info.modalities,
        "grounding": "image" in info.modalities,
        "template_kwargs": info.template_options,
        "pages": {n: getattr(info.pages, n) for n in ("prompt", "markup", "options", "tables")},
    }
    cards: list[Json] = [base | {"id": name} for name in (served, *request.app.state.aliases)]
    cards += [base | {"id": name, "root": name, "parent": served} for name in adapters]
    if not speaks_anthropic(request.scope):
        return cards
    own = {"type": "model", "created_at": datetime.fromtimestamp(_STARTED, UTC)}
    own |= {"lifecycle": "active", "max_input_tokens": info.max_model_len}
    return [card | own | {"display_name": card["id"]} for card in cards]
