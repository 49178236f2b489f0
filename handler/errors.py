"""The closed set of ways in which a request ends without its answer. Types and statuses are TGI's where it has one."""

MAX_MESSAGE_CHARACTERS = 1000
STILL_LOADING = "The model is still loading; wait until /ping answers 200"


class RequestError(Exception):
    status = 500
    error_type = "internal"
    prefix = ""

    def __init__(self, message: str, param: str | None = None) -> None:
        if len(message) > MAX_MESSAGE_CHARACTERS:  # it quotes the caller, and the cause may come before or after
            message = f"{message[: MAX_MESSAGE_CHARACTERS // 2]}...{message[-MAX_MESSAGE_CHARACTERS // 2 :]}"
        super().__init__(self.prefix + message)
        self.param = param
        self.logged = str(self)


class Invalid(RequestError):
    status, error_type, prefix = 422, "validation", "Input validation error: "


class SchemaError(Invalid):
    """A field is missing or has the wrong type. TGI gives this a status of its own even for a stream."""


class Malformed(SchemaError):
    status = 400


class TooLarge(Invalid):
    status = 413


class Unsupported(Invalid):
    def __init__(self, param: str, instead: str = "") -> None:
        super().__init__(f"`{param}` is not supported{instead and ': '}{instead}", param)


class BadConstraint(Invalid):
    def __init__(self, param: str, cause: str) -> None:
        super().__init__(f"grammar is not valid: in `{param}`, {cause}", param)
        self.logged = f"{self.prefix}grammar is not valid: in `{param}`"  # the cause quotes the caller's text


class ConstraintMissed(RequestError):
    """The model's answer breaks a rule that no grammar can hold it to. The server is not at fault."""

    status, error_type = 422, "validation"


class TooLong(Invalid):
    """The dialects word this differently, and programs match on the words."""

    def __init__(self, message: str, limit: int, prompt_tokens: int, new_tokens: int | None) -> None:
        super().__init__(message)
        self.limit = limit
        self.prompt_tokens = prompt_tokens
        self.new_tokens = new_tokens


class TemplateFailed(RequestError):
    status, error_type, prefix = 422, "template_error", "Template error: "


class Unauthorized(RequestError):
    status, error_type = 401, "unauthorized"


class Forbidden(RequestError):
    status, error_type = 403, "forbidden"


class Overloaded(RequestError):
    status, error_type = 429, "overloaded"


class GenerationFailed(RequestError):
    status, error_type, prefix = 424, "generation", "Request failed during generation: "


class Incomplete(RequestError):
    error_type, prefix = "incomplete_generation", "Incomplete generation: "


class Unavailable(RequestError):
    status, error_type = 503, "unavailable"


class PastDeadline(RequestError):
    status, error_type = 504, "deadline"


class Dropped(RequestError):
    """Nobody is left to read this one. The status is the one that nginx logs for it."""

    status, error_type = 499, "dropped"

    def __init__(self) -> None:
        super().__init__("The caller left before the answer was complete")
