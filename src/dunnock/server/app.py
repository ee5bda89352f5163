"""The routes."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dunnock.errors import DunnockError, shown
from dunnock.model import Model
from dunnock.server import PLACES, playground
from dunnock.server.errors import ApiError, as_api_error
from dunnock.server.exchange import Exchange
from dunnock.server.fields import check_model
from dunnock.server.guard import Guard
from dunnock.server.service import Service


def create_app(
    model: Model,
    name: str,
    defaults: Mapping[str, Any] | None = None,
    *,
    api_key: str | None = None,
    hosts: Iterable[str] = (),
    places: int = PLACES,
    model_words: Sequence[str] = (),
) -> FastAPI:
    """`defaults` are options for requests that lack them, and `hosts` further names to answer."""
    service = Service(model, name, defaults or {}, places)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "dunnock"}
    # FastAPI's own pages load scripts from other sites.
    app = FastAPI(lifespan=service.lifespan, openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, api_key=api_key, hosts=hosts)
    for kind in (DunnockError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _failure)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(service, is_chat=False)

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(service, is_chat=True)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        check_model(asked, name)
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"Content-Type": content_type})

    app.include_router(playground.router(model, service.desk, name, model_words))
    return app


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            f"{error.detail}: {request.method} {shown(request.scope['path'])}. Text comes from a "
            "POST to /v1/completions or /v1/chat/completions.",
            status=error.status_code,
            headers=error.headers,
        )
    return as_api_error(error).response()
