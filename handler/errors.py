"""The closed set of errors that can end a request. Types and statuses are TGI's where it has one."""

from msgspec import UNSET, Struct, UnsetType

from mainstay.handler.observability.timing import Timings

MAX_MESSAGE_CHARACTERS = 1000
STILL_LOADING = "The model is still loading; wait until /ping answers 200"


class ErrorReply(Struct, forbid_unknown_fields=True):
    """An error in TGI's format, for every route that has no other. It has `timings` where it ends a stream."""

    error: str
    error_type: str
    timings: Timings | UnsetType = UNSET


class RequestError(Exception):
    """An error that the caller is told of. `param` is the field at fault, and `logged` is the log's message."""

    status = 500
    error_type = "internal"
    prefix = ""

    def __init__(self, message: str, param: str | None = None) -> None:
        if len(message) > MAX_MESSAGE_CHARACTERS:  # it quotes the caller, and the cause may come before or after
            half = MAX_MESSAGE_CHARACTERS // 2
            message = f"{message[:half]}...{message[-half:]}"
        super().__init__(self.prefix + message)
        self.param = param
        self.logged = str(self)


class Invalid(RequestError):
    """The request breaks a rule."""

    status = 422
    error_type = "validation"
    prefix = "Input validation error: "


class SchemaError(Invalid):
    """A field is missing or has the wrong type. TGI gives this a status of its own even for a stream."""


class Malformed(SchemaError):
    """The body is not JSON."""

    status = 400


class TooLarge(Invalid):
    """The body is over the payload limit."""

    status = 413


class Unsupported(Invalid):
    """A parameter would change the output, and this server cannot honour it."""

    def __init__(self, param: str, instead: str = "") -> None:
        advice = f": {instead}" if instead else ""
        super().__init__(f"`{param}` is not supported{advice}", param)


class BadConstraint(Invalid):
    """A JSON schema, regex or choice cannot be compiled to a grammar."""

    def __init__(self, param: str, cause: str) -> None:
        super().__init__(f"grammar is not valid: in `{param}`, {cause}", param)
        self.logged = f"{self.prefix}grammar is not valid: in `{param}`"  # the cause quotes the caller's text


class ConstraintMissed(RequestError):
    """The model's output breaks a rule that no grammar can hold it to. The server is not at fault."""

    status = 422
    error_type = "validation"


class TooLong(Invalid):
    """The request exceeds the context length. Each dialect has its own words for it, which programs match on."""

    def __init__(self, message: str, limit: int, prompt_tokens: int, new_tokens: int | None) -> None:
        super().__init__(message)
        self.limit = limit
        self.prompt_tokens = prompt_tokens
        self.new_tokens = new_tokens


class TemplateFailed(RequestError):
    """The chat template is missing, or raised an error."""

    status = 422
    error_type = "template_error"
    prefix = "Template error: "


class Unauthorized(RequestError):
    """The API key is missing or wrong."""

    status = 401
    error_type = "unauthorized"


class Forbidden(RequestError):
    """A browser called from an origin that is not allowed, or a caller named a file that is not."""

    status = 403
    error_type = "forbidden"


class NotFound(RequestError):
    """No model or adapter has that name."""

    status = 404
    error_type = "not_found"


class Conflict(RequestError):
    """An adapter's name is taken, or its registration cannot change."""

    status = 409
    error_type = "conflict"


class AdapterFailed(RequestError):
    """An adapter that is being registered cannot be read, or the engine refuses it."""

    status = 424
    error_type = "adapter"

    def __init__(self, label: str, cause: str) -> None:
        super().__init__(f"The adapter {label!r} could not be loaded: {cause}")


class NoRoom(RequestError):
    """The adapters' store is full."""

    status = 507
    error_type = "insufficient_storage"


class Overloaded(RequestError):
    """The server is at a concurrency limit."""

    status = 429
    error_type = "overloaded"


class GenerationFailed(RequestError):
    """The engine refused the request, or gave up on it."""

    status = 424
    error_type = "generation"
    prefix = "Request failed during generation: "


class Incomplete(RequestError):
    """The request was interrupted, and could not be resumed."""

    error_type = "incomplete_generation"
    prefix = "Incomplete generation: "


class Unavailable(RequestError):
    """The server is starting or stopping."""

    status = 503
    error_type = "unavailable"


class PastDeadline(RequestError):
    """A call on `/invocations` is about to exceed SageMaker's time limit."""

    status = 504
    error_type = "deadline"


class Dropped(RequestError):
    """The caller has disconnected, so only the log shows this. The status is the one that nginx logs for it."""

    status = 499
    error_type = "dropped"

    def __init__(self) -> None:
        super().__init__("The caller left before the answer was complete")
