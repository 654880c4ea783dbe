"""A failure, as the OpenAI API words it."""

from typing import Any, NamedTuple

from ntransformer.engine.dispatch import StoppedError
from ntransformer.errors import ContextError, Error, InputError


class ApiError(NamedTuple):
    status: int
    code: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ContextError):
            return cls(400, "context_length_exceeded", str(error))
        if isinstance(error, InputError):
            return cls(400, "invalid_request", str(error), getattr(error, "field", None))
        if isinstance(error, StoppedError):
            return cls(503, "shutting_down", str(error))
        known = isinstance(error, Error)
        return cls(500, "engine_error", str(error) if known else "The engine failed. See its log.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }
