"""The page at `/`. `docs/playground.md` describes it."""

from dunnock.server.playground.routes import router

__all__ = ["router"]
