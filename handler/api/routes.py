"""The route table, gathered from the `ROUTES` list of each module in this package.

The Flask app, the OpenAPI description and the choice of a dialect on `/invocations` are all built from it. A dialect
that has no route of its own is in its module's `DIALECTS`.
"""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from flask import Response

from mainstay.handler import api
from mainstay.handler.api.base import Dialect
from mainstay.handler.protocol.config import HandlerConfig

PATH_VARIABLE = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Route:
    """A route that generates nothing, and that one function answers.

    `view` is given the `WorkerState`, and by name each `{variable}` of the path. Its value may hold slashes.
    """

    method: str
    path: str
    summary: str
    view: Callable[..., Response]
    body_type: Any = None  # this and the next may be a tuple of alternatives
    reply_type: Any = None  # `str` for plain text
    needs_key: bool = True
    invocable: bool = False  # `route=` on `/invocations` reaches it; only for routes that tokenize and change nothing
    dialect: type[Dialect] | None = None  # whose errors and request id it has, if not TGI's
    takes_query: bool = False  # the body's fields may come in the query string instead
    is_on: Callable[[HandlerConfig], bool] = lambda settings: True  # if not, `view` refuses, and it is not described


@dataclass(frozen=True)
class GenerationRoute:
    """A POST route that generates text, in one dialect. `route=` on `/invocations` reaches each."""

    path: str
    summary: str
    dialect: type[Dialect] | None  # None lets the body choose among `invocation_dialects`
    is_on: Callable[[HandlerConfig], bool] = lambda settings: True  # if not, there is no such route


def _gathered(list_name: str) -> list[Any]:
    modules = pkgutil.walk_packages(api.__path__, prefix=f"{api.__name__}.")
    return [item for module in modules for item in getattr(import_module(module.name), list_name, ())]


@cache
def route_table() -> list[Route | GenerationRoute]:
    return _gathered("ROUTES")


@cache
def invocation_dialects(lmi_format: str | None = None) -> list[type[Dialect]]:
    """Return the dialects that `/invocations` serves, in the order in which they are offered a body."""
    routed = [route.dialect for route in route_table() if isinstance(route, GenerationRoute)]
    dialects = dict.fromkeys(routed + _gathered("DIALECTS"))
    served = [each for each in dialects if each and each.prompt_key and each.lmi_format in (None, lmi_format)]
    return sorted(served, key=lambda dialect: (-dialect.priority, dialect.prompt_key))


def default_dialect(settings: HandlerConfig) -> type[Dialect]:
    """Return the dialect in which `/invocations` refuses a body that none recognizes."""
    return invocation_dialects(settings.lmi_format)[0] if settings.speaks_lmi else Dialect


def prompt_keys() -> list[str]:
    """Return each key under which a body may hold its prompt."""
    return sorted({dialect.prompt_key for dialect in invocation_dialects()})
