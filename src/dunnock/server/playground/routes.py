"""The playground's routes: the page, its files, and what it needs to know of the model."""

from collections.abc import Sequence
from importlib import resources
from pathlib import PurePath
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from dunnock.errors import shown
from dunnock.model import Model
from dunnock.server import fields, values
from dunnock.server.errors import ApiError
from dunnock.server.playground.command import Commands, NoFlagError, curl
from dunnock.server.playground.form import Json, defaults_in_force, description
from dunnock.tools.desk import Desk

# Not from `mimetypes`, which on Windows may call a script plain text, and so stop it running.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # so the browser refuses to read any string as HTML
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_FOR_DUNNOCK = "Run it in the folder where the server was started. It gives the same text."
_FOR_CURL = "The dunnock command cannot {}, so this one asks the server for the text, as JSON."


async def _fields_of(request: Request) -> values.Fields:
    return values.parsed(await values.body_of(request))


_Body = Annotated[values.Fields, Depends(_fields_of)]


def router(model: Model, desk: Desk, name: str, model_words: Sequence[str]) -> APIRouter:
    """The routes under `/playground` serve the page alone, and are no part of the API.

    `model_words` load this model on a command line: its name, `--tokenizer` and the like.
    """
    routes = APIRouter(include_in_schema=False)
    commands = Commands(model, desk, model_words)
    files = {
        file.name: (file.read_bytes(), _TYPES[suffix])
        for file in (resources.files("dunnock.server.playground") / "static").iterdir()
        if (suffix := PurePath(file.name).suffix) in _TYPES
    }

    def ask_of(body: values.Fields) -> fields.Ask:
        return fields.read(dict(body), name, is_chat="messages" in body)

    @routes.get("/static/{file}")
    async def static(file: str) -> Response:
        if file not in files:
            raise ApiError(f"The playground has no file {shown(file)}.", status=404)
        content, media_type = files[file]
        return Response(content, media_type=media_type, headers=_HEADERS)

    @routes.get("/")
    async def page() -> Response:
        return await static("index.html")

    @routes.get("/playground/model")
    def about() -> Json:
        return description(model, desk, name)

    # These two take the body of a request for text.
    @routes.post("/playground/defaults")
    def in_force(body: _Body) -> Json:
        ask = ask_of(body)
        return {"defaults": defaults_in_force(desk, ask.options, is_chat=ask.is_chat)}

    @routes.post("/playground/command")
    def command(body: _Body, request: Request) -> Json:
        ask = ask_of(body)
        try:
            return {"command": commands.dunnock(ask), "note": _FOR_DUNNOCK}
        except NoFlagError as lack:
            # The page knows its own address better than a server behind a proxy does.
            base = request.query_params.get("address", str(request.base_url))
            url = f"{base}v1/{'chat/' * ask.is_chat}completions"
            text = curl(url, body, with_key="authorization" in request.headers)
            return {"command": text, "note": _FOR_CURL.format(lack)}

    return routes
