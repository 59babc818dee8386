"""The routes."""

import time

from fastapi import FastAPI, Request, Response

from vlm.engine.engine import Engine
from vlm_api.chat import chat_completions
from vlm_api.errors import handle_errors, json_response


def create_app(engine: Engine) -> FastAPI:
    app = FastAPI(title="vlm", docs_url=None, redoc_url=None)
    handle_errors(app)
    created = int(time.time())

    @app.get("/health")
    async def health() -> Response:
        if problem := engine.problem:
            return json_response({"status": "unavailable", "reason": problem}, 503)
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        loaded = engine.loaded
        card = {"id": loaded.name, "object": "model", "created": created, "owned_by": "vlm"}
        limits = {"max_model_len": loaded.limits.max_model_len}
        return json_response({"object": "list", "data": [card | limits]})

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await chat_completions(engine, request)

    return app
