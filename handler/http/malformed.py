"""Answers a request that gunicorn could not parse or reply to. gunicorn itself would answer in HTML."""

import re
from http import HTTPStatus

import structlog
from gunicorn.http import errors

from mainstay.handler.http.connection import Connection

log = structlog.get_logger(target="handler")

_STATUSES = {
    errors.ExpectationFailed: HTTPStatus.EXPECTATION_FAILED,
    errors.LimitRequestHeaders: HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
    errors.LimitRequestLine: HTTPStatus.REQUEST_URI_TOO_LONG,
    errors.UnsupportedTransferCoding: HTTPStatus.NOT_IMPLEMENTED,
}
_RESPONSE_ERRORS = (errors.InvalidResponseHeader, errors.InvalidResponseHeaderName)


def refuse(connection: Connection, error: Exception) -> None:
    if not isinstance(error, errors.ParseException) or isinstance(error, _RESPONSE_ERRORS):
        log.error("Unexpected error", exc_info=error)
        connection.refuse(HTTPStatus.INTERNAL_SERVER_ERROR, "internal", "Internal error; the log has it")
        return
    # gunicorn quotes the bytes that it could not parse, which may be a prompt or a key.
    cause = re.split("['\"]", str(error))[0].rstrip("b: ")
    status = _STATUSES.get(type(error), HTTPStatus.BAD_REQUEST)
    log.warning(f"Invalid request from ip={connection.peer[0]}: {cause}", status=status.value, error_type="validation")
    connection.refuse(status, "validation", f"The request is not valid HTTP: {cause}")
