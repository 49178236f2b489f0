"""What LMI's two formats share: JSON lines, errors, and which keys of a body count."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from msgspec import UNSET, Struct, UnsetType

from mainstay.handler.api.base import Dialect, Reply
from mainstay.handler.api.body import Json
from mainstay.handler.api.routes import GenerationRoute
from mainstay.handler.errors import ConstraintMissed, Invalid, NotFound, RequestError, TemplateFailed, TooLarge
from mainstay.handler.observability.timing import Timings
from mainstay.handler.protocol.json_lines import one_line_json

BAD_BODY = 424

# What LMI hands on to vLLM and a dialect may have no field for. These are kept, and so refused by name.
_READ_BY_VLLM = frozenset(
    {
        "allowed_token_ids",
        "bad_words",
        "chat_template",
        "documents",
        "echo",
        "function_call",
        "functions",
        "logits_processors",
        "logprob_token_ids",
        "prompt_embeds",
        "prompt_logprobs",
        "repetition_detection",
        "return_token_ids",
        "return_tokens_as_token_ids",
        "structural_tag",
        "thinking_token_budget",
        "truncation_side",
        "use_beam_search",
        "vllm_xargs",
    }
)


class LmiErrorReply(Reply):
    """An error in LMI's format. `code` is its HTTP status, or the one that it would have had outside a stream."""

    error: str
    code: int


class Lmi(Dialect):
    """The base of LMI's dialects, whose streams are JSON lines."""

    error_reply_type: ClassVar[Any] = LmiErrorReply
    stream_content_type = "application/jsonlines"
    end_of_stream = b""

    def frame(self, event: Struct) -> bytes:
        return one_line_json(event) + b"\n"

    @staticmethod
    def error(error: RequestError, timings: Timings | UnsetType = UNSET) -> tuple[Any, int]:
        is_callers_fault = isinstance(error, Invalid | TemplateFailed | ConstraintMissed | NotFound)
        # An overload stays 429. LMI's 503 would count as a failure with SageMaker, and roll an update back.
        status = BAD_BODY if is_callers_fault and not isinstance(error, TooLarge) else error.status
        return LmiErrorReply(str(error), status), status


def read_by_lmi(given: Mapping[str, Any], fields: Collection[str]) -> Json:
    """Return a body without the keys that LMI passes over. Its callers send them, and other dialects refuse some."""
    kept = {*fields, *_READ_BY_VLLM}
    return {key: value for key, value in given.items() if key in kept}


ROUTES = [
    GenerationRoute(
        "/predictions/{name}",
        "LMI's other name for /invocations; any name is this model's",
        dialect=None,
        is_on=lambda settings: settings.speaks_lmi,
    )
]
