"""A failure, as OpenAI's and Anthropic's APIs word it."""

from typing import NamedTuple

from ntransformer.engine.dispatch import StoppedError
from ntransformer.errors import ContextError, Error, InputError
from ntransformer.protocol.bodies import Json

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class UnknownModelError(InputError):
    """A request names a model that is not served."""


class LoadError(Error):
    """The model that a request names could not be loaded."""


class ApiError(NamedTuple):
    status: int
    code: str
    message: str
    param: str | None = None
    counts: tuple[int, int] | None = None
    """Of a prompt that is too long: its tokens, and the context's."""

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ContextError):
            counts = (error.tokens, error.context) if error.tokens and error.context else None
            return cls(400, "context_length_exceeded", str(error), counts=counts)
        if isinstance(error, UnknownModelError):
            return cls(404, "model_not_found", str(error), "model")
        if isinstance(error, LoadError):
            return cls(500, "load_failed", str(error))
        if isinstance(error, InputError):
            return cls(400, "invalid_request", str(error), getattr(error, "field", None))
        if isinstance(error, StoppedError):
            return cls(503, "shutting_down", str(error))
        known = isinstance(error, Error)
        return cls(500, "engine_error", str(error) if known else "The engine failed. See its log.")

    # Agents compact their conversation when they find these openings, to the letter.

    def body(self) -> Json:
        message = self.message
        if self.counts:
            message = f"This model's maximum context length is {self.counts[1]} tokens. {message}"
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> Json:
        message = self.message
        if self.counts:
            tokens, context = self.counts
            message = f"prompt is too long: {tokens} tokens > {context - 1} maximum. {message}"
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
