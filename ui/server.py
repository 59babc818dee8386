"""The web chat's own server: the gate, then our routes, then Gradio."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.staticfiles import StaticFiles

from vlm import InvalidInput, host
from vlm_ui.client import ApiError, Client
from vlm_ui.gate import Gate
from vlm_ui.routes.answers import answer_routes
from vlm_ui.routes.exports import export_routes
from vlm_ui.routes.files import file_routes
from vlm_ui.routes.status import status_routes
from vlm_ui.store import Store

_STATIC = Path(__file__).parent / "static"


def serve(
    listener: socket.socket, folder: Path, url: str, keys: Sequence[str], mounted: bool
) -> None:
    """Serve the page until a signal comes. Uploads go in `folder`, which the caller removes."""
    store, client = Store(folder / "files"), Client(url, keys[0] if keys else None, mounted)
    # Gradio reads these as it is imported.
    os.environ.update(
        GRADIO_TEMP_DIR=str(folder / "gradio"),
        GRADIO_ANALYTICS_ENABLED="False",
        GRADIO_RUN_HISTORY="False",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    with host.importing():
        from vlm_ui.page import mount_page

    app = FastAPI(openapi_url=None, lifespan=store.sweeping)
    for kind in (InvalidInput, ApiError):
        app.add_exception_handler(kind, _refuse)
    for router in (
        answer_routes(client, store),
        export_routes(client, store),
        file_routes(store),
        status_routes(client),
    ):
        app.include_router(router, prefix="/chat")
    app.mount("/chat/assets", StaticFiles(directory=_STATIC))
    mount_page(app, _STATIC / "icon.svg")
    settings = uvicorn.Config(
        Gate(app, keys), log_level="warning", timeout_keep_alive=75, timeout_graceful_shutdown=2
    )
    uvicorn.Server(settings).run([listener])


async def _refuse(_: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), 400)
