"""Errors whose message is meant for the user."""


class AntiphonError(Exception):
    """A failure explained in one sentence. `param` names the request field at fault."""

    status = 500
    code = "server_error"
    retry_after: int | None = None  # Seconds

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.code


class InvalidRequest(AntiphonError):
    status = 400
    code = "invalid_value"


class LimitExceeded(InvalidRequest):
    code = "limit_exceeded"


class BodyTooLarge(LimitExceeded):
    status = 413


class BodyTooSlow(InvalidRequest):
    status = 408
    code = "request_timeout"


class Forbidden(InvalidRequest):
    status = 403
    code = "forbidden"


class NotFound(InvalidRequest):
    status = 404
    code = "not_found"


class BadGateway(AntiphonError):
    """The other server that writes the text has failed."""

    status = 502
    code = "upstream_error"


class Unavailable(AntiphonError):
    status = 503
    code = "unavailable"
    retry_after = 5


class OutOfMemory(Unavailable):
    code = "out_of_memory"


class Overloaded(AntiphonError):
    status = 429
    code = "overloaded"
    retry_after = 2


class LoadError(AntiphonError):
    """The model cannot be served: it is missing, unsupported or too large."""


class Unsupported(LoadError):
    """A checkpoint has a feature that its family lacks. transformers may still run it."""

    def __init__(self, message: str, feature: str = "") -> None:
        super().__init__(message)
        self.feature = feature
