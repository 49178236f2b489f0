"""`/adapters`, through which SageMaker registers and removes adapters. The statuses and the other routes are LMI's."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
import structlog
from flask import Response, request
from msgspec import Meta, Struct, structs

from mainstay.engine.protocol.adapter import Adapter
from mainstay.handler.adapters import choosing, proving, reading
from mainstay.handler.api.base import Reply
from mainstay.handler.api.body import json_response, read_body
from mainstay.handler.api.routes import Route
from mainstay.handler.errors import AdapterFailed, Conflict, Malformed, NoRoom, RequestError
from mainstay.handler.protocol.adapter_registry import Register
from mainstay.handler.protocol.adapter_store import StoreFull
from mainstay.handler.worker_state import WorkerState

log = structlog.get_logger(target="handler")

# A name comes back in a header and in a path.
_Name = Annotated[str, Meta(pattern=r"^(?!.*\n)[!-.0-~]+(/[!-.0-~]+)*$", max_length=256)]
_Folder = Annotated[str, Meta(pattern=r"^/[^\x00]*$", max_length=4096)]
_RULES = {
    "name": "up to 256 visible ASCII characters",
    "src": "the absolute path of a folder",
    "preload": "true or false",
    "pin": "true or false",
}


class RegisterAdapter(Struct):
    """An adapter to register: its name, and the folder that has peft's files."""

    name: _Name
    src: _Folder
    preload: bool = True  # it is loaded, and so proved, before the reply
    pin: bool = False  # when another adapter needs its place on the device, it gives way last


class UpdateAdapter(Struct):
    """What to change of a registration. `src` cannot change."""

    src: str | None = None
    preload: bool | None = None
    pin: bool | None = None


class AdapterStatus(Reply):
    """What has been done."""

    status: str


class AdapterDescription(Reply):
    """A registered adapter."""

    name: str
    src: str
    preload: bool
    pin: bool


class AdapterList(Reply):
    """All adapters, in the order of their registration."""

    adapters: list[AdapterDescription]


Arguments = TypeVar("Arguments", RegisterAdapter, UpdateAdapter)


def _register(state: WorkerState) -> Response:
    asked = _arguments(state, RegisterAdapter)
    _check_pin(asked.preload, asked.pin)
    state.require_loaded()
    label = _label(asked.name)
    conflict = Conflict(f"The adapter {label!r} is registered already: delete it first")
    if state.adapters.find(asked.name):
        raise conflict
    try:
        with reading.open_files(asked.src, state.settings.adapter_folders) as files, state.adapters.copy(files) as copy:
            adapter = structs.replace(copy.adapter, pinned=asked.pin)
            if asked.preload:
                _prove(state, adapter, label)
            if not state.adapters.register(Register(asked.name, copy.id, adapter, asked.src, asked.preload)):
                raise conflict
    except StoreFull as error:
        raise NoRoom(f"There is no room for the adapter {label!r}: {error}") from error
    except OSError as error:
        raise AdapterFailed(label, error.strerror or str(error)) from error
    return _done(asked.name, "registered", src=asked.src)


def _update(state: WorkerState, name: str) -> Response:
    asked = _arguments(state, UpdateAdapter)
    old = _changeable(state, name)
    if asked.src not in (None, old.src):
        raise Malformed("`src` cannot change: delete the adapter, and register it again", "src")
    preload = old.preload if asked.preload is None else asked.preload
    pin = old.adapter.pinned if asked.pin is None else asked.pin
    _check_pin(preload, pin)
    with state.adapters.use(name) as adapter:
        if adapter and preload:
            _prove(state, structs.replace(adapter, pinned=pin), _label(name))
        elif adapter:
            _unpin(state, adapter)
    state.adapters.update(structs.replace(old, preload=preload, adapter=structs.replace(old.adapter, pinned=pin)))
    return _done(name, "updated")


def _unregister(state: WorkerState, name: str) -> Response:
    registration = _changeable(state, name)
    with state.adapters.use(name) as adapter:
        state.adapters.unregister(registration)
        if adapter:
            _unpin(state, adapter)
    return _done(name, "unregistered")


def _list(state: WorkerState) -> Response:
    return json_response(AdapterList([*map(_description, state.adapters.registrations())]))


def _describe(state: WorkerState, name: str) -> Response:
    return json_response(_description(_find(state, name)))


def _arguments(state: WorkerState, arguments_type: type[Arguments]) -> Arguments:
    """Read the arguments from the query string, where SageMaker puts them, and from the body if there is one."""
    body = read_body(state.settings.payload_limit, may_be_empty=True)
    given = {key: value for key, value in body.items() if value is not None}
    for key, text in request.args.items(multi=True):
        parsed = {"true": True, "false": False}.get(text.lower(), text) if key in ("preload", "pin") else text
        if given.setdefault(key, parsed) != parsed and key in _RULES:
            raise Malformed(f"`{key}` is given twice, with different values", key)
    values = {}
    for field in structs.fields(arguments_type):
        value = given.get(field.name)
        try:
            if value is not None or field.required:
                values[field.name] = msgspec.convert(value, field.type, strict=False)
        except msgspec.ValidationError:
            shown = "nothing" if value is None else repr(value)
            raise Malformed(f"`{field.name}` must be {_RULES[field.name]}. Given: {shown}", field.name) from None
    return arguments_type(**values)


def _check_pin(preload: bool, pin: bool) -> None:
    if pin and not preload:
        raise Malformed("`pin` needs `preload`", "pin")


def _prove(state: WorkerState, adapter: Adapter, label: str) -> None:
    if failure := proving.failure_of(adapter, state, request.environ["gunicorn.socket"].is_disconnected):
        raise AdapterFailed(label, failure)


def _unpin(state: WorkerState, adapter: Adapter) -> None:
    """Tell the engine that a pin has ended. It learns only from requests, and would keep the slot for ever."""
    if adapter.pinned:
        with suppress(RequestError):
            _prove(state, structs.replace(adapter, pinned=False), label="")


def _find(state: WorkerState, name: str) -> Register:
    if registration := state.adapters.find(name):
        return registration
    raise choosing.not_registered(_label(name))


def _changeable(state: WorkerState, name: str) -> Register:
    registration = _find(state, name)
    if name in state.settings.adapter_names:
        raise Conflict(f"The adapter {name!r} is from LORA_ADAPTERS, so only a new start changes it")
    return registration


def _description(registration: Register) -> AdapterDescription:
    return AdapterDescription(registration.name, registration.src, registration.preload, registration.adapter.pinned)


def _label(name: str) -> str:
    return request.headers.get(choosing.ALIAS_HEADER) or name


def _done(name: str, outcome: str, **fields: str) -> Response:
    log.info(f"Adapter {outcome}", adapter=name, **fields)
    return json_response(AdapterStatus(f"Adapter {_label(name)} {outcome}"))


def _serve(view: Callable[..., Response], state: WorkerState, **variables: str) -> Response:
    """Run a view if the routes are on. A refusal is logged, since SageMaker may not pass it on."""
    try:
        if not state.settings.adapter_routes:
            raise Malformed("/adapters is off: set MAINSTAY_ADAPTER_ROUTES=true, or an API_KEY")
        return view(state, **variables)
    except RequestError as error:
        log.warning("Adapter call refused", route=request.path, status=error.status, cause=error.logged)
        raise


def _route(method: str, path: str, summary: str, view: Callable[..., Response], body: Any, reply: Any) -> Route:
    return Route(
        method,
        path,
        summary,
        partial(_serve, view),
        body,
        reply,
        takes_query=body is not None,
        is_on=lambda settings: bool(settings.adapter_routes),
    )


ROUTES = [
    _route("POST", "/adapters", "Register an adapter", _register, RegisterAdapter, AdapterStatus),
    _route("GET", "/adapters", "The adapters", _list, None, AdapterList),
    _route("GET", "/adapters/{name}", "One adapter", _describe, None, AdapterDescription),
    _route("DELETE", "/adapters/{name}", "Remove an adapter", _unregister, None, AdapterStatus),
    _route("POST", "/adapters/{name}/update", "Change `preload` or `pin`", _update, UpdateAdapter, AdapterStatus),
]
