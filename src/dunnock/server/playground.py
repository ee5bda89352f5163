"""The playground's routes: the page, its files, and what it needs to know of the model."""

from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, HTTPException, Response

from dunnock.model import Model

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


def router(
    model: Model, name: str, defaults: Mapping[str, Any], model_words: Sequence[str] = ()
) -> APIRouter:
    """`/` and `/static/*` must be open without the API key, and `/playground/*` must need it.

    Args:
        defaults: The options that were given as flags to `serve`.
        model_words: `cli.model_words.model_words(arguments)`. Without them, a copied command
            lacks `--tokenizer`, `--code`, `--set` and the like.
    """
    routes = APIRouter(include_in_schema=False)
    files = {
        file.name: (file.read_bytes(), _TYPES[suffix])
        for file in (resources.files("dunnock.server") / "static").iterdir()
        if (suffix := PurePath(file.name).suffix) in _TYPES
    }

    @routes.get("/static/{file}")
    async def static(file: str) -> Response:
        if file not in files:
            raise HTTPException(404, "The playground has no such file.")
        content, media_type = files[file]
        return Response(content, media_type=media_type, headers=_HEADERS)

    @routes.get("/")
    async def page() -> Response:
        return await static("index.html")

    @routes.get("/playground/model")
    def description() -> dict[str, Any]:
        return {"name": name, "family": model.info.family}

    return routes
