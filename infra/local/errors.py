"""The errors of the runtime API, in the shapes that AWS's clients read."""

MESSAGE_CHARACTERS = 2048


class ApiError(Exception):
    """An error of the runtime API, with its HTTP status and its `x-amzn-ErrorType`."""

    def __init__(self, status: int, code: str, message: str, **fields: object) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.body = {"Message": message[:MESSAGE_CHARACTERS], **fields}


class Invalid(ApiError):
    """A request that SageMaker refuses before it reaches the container."""

    def __init__(self, message: str, **fields: object) -> None:
        super().__init__(400, "ValidationError", message, **fields)


class ModelError(ApiError):
    """A failure of the container. `original_status` is its own status, or 0 where it gave no usable reply."""

    def __init__(self, original_status: int, text: str) -> None:
        side = "client" if 400 <= original_status < 500 else "server"
        code = "CLIENT_ERROR_FROM_MODEL" if side == "client" else "INTERNAL_FAILURE_FROM_MODEL"
        super().__init__(
            424,
            "ModelError",
            f'Received {side} error ({original_status}) from primary with message "{text}".'
            " See the server's log for more information.",
            ErrorCode=code,
            OriginalStatusCode=original_status,
            OriginalMessage=text[:MESSAGE_CHARACTERS],
            LogStreamArn="arn:aws:logs:local:000000000000:log-group:/aws/sagemaker/Endpoints/local",
        )
        self.original_status = original_status
