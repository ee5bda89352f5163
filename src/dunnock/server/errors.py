"""Failures, in OpenAI's shape."""

import json
import logging
from collections.abc import Mapping

from fastapi import Response
from starlette.requests import ClientDisconnect

from dunnock.errors import DunnockError, MemoryShortageError, OutsideTableError
from dunnock.tools.desk import UnsoundError

CLIENT_LEFT = 499  # as nginx has it
logger = logging.getLogger("uvicorn.error")


class ApiError(DunnockError):
    """`param` is the field at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def body(self) -> bytes:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error}).encode()

    def response(self) -> Response:
        return Response(self.body(), self.status, self.headers, "application/json")


def as_api_error(error: BaseException) -> ApiError:
    """What nobody foresaw is logged, and the client gets none of its details."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ClientDisconnect):
        return ApiError("The client left.", status=CLIENT_LEFT)
    if isinstance(error, MemoryShortageError):
        return ApiError(str(error), status=503)
    if isinstance(error, UnsoundError | OutsideTableError):
        return ApiError(str(error), status=500)
    if isinstance(error, DunnockError):
        return ApiError(str(error))
    logger.error("A request failed.", exc_info=error)
    return ApiError("The server failed on this request. Its log has the cause.", status=500)
