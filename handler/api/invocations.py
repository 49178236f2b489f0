"""SageMaker's one route, `/invocations`, and how a call's custom attributes send it on to another.

The request's path stays `/invocations`, so it keeps that route's deadlines and its share of the prefix cache.
"""

import re

from mainstay.handler.api.routes import PATH_VARIABLE, GenerationRoute, Route, route_table
from mainstay.handler.errors import Invalid, NotFound

INVOCATIONS = GenerationRoute(
    "/invocations",
    "SageMaker's route: any of the bodies, or with `route=/PATH` in the custom attributes that route's",
    dialect=None,
)
ROUTES = [INVOCATIONS]

# As in AWS's vLLM image, a space or a comma ends it. So does the `;` of our own attributes, and a query string.
_ROUTE_ATTRIBUTE = re.compile(r"(?:^|[\s,;])route=([^\s,;?]*)")


def chosen_route(custom_attributes: str) -> Route | GenerationRoute:
    """Return the route that a call asks for. IAM lets any caller invoke, so only `invocable` routes are reached."""
    routes = [route for route in route_table() if isinstance(route, GenerationRoute) or route.invocable]
    reachable = {route.path: route for route in routes if not PATH_VARIABLE.search(route.path)}
    values = filter(None, _ROUTE_ATTRIBUTE.findall(custom_attributes))
    # A value that is no path, such as `route=blue`, is the caller's own attribute.
    paths = {"/" + value.removeprefix("/") for value in values if value.startswith("/") or f"/{value}" in reachable}
    if not paths:
        return INVOCATIONS
    if len(paths) > 1:
        raise Invalid(f"the custom attributes can have only one `route=`. Given: {len(paths)}")
    [path] = paths
    if path not in reachable:
        raise NotFound(f"`route=` in the custom attributes must be one of {', '.join(sorted(reachable))}")
    return reachable[path]
