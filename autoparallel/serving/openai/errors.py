"""Errors in OpenAI's form."""

from typing import Any

from starlette.exceptions import HTTPException

_CODES = {401: "invalid_api_key", 413: "request_too_large"}


class FieldError(HTTPException):
    """The request's field `param` is invalid or unsupported. `code` is OpenAI's identifier for the cause."""

    def __init__(self, param: str, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


def format_error(error: Exception, status: int, message: str) -> dict[str, Any]:
    """Return the body of a response with `status`, which is also the last event of a stream that fails."""
    param, code = (error.param, error.code) if isinstance(error, FieldError) else (None, _CODES.get(status))
    error_type = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}
