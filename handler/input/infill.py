"""Fill-in-the-middle: the prompt that has a code model write what goes between a prefix and a suffix."""

from dataclasses import replace
from typing import NamedTuple

from mainstay.handler.errors import Invalid, Unsupported
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.tokenizer import Tokenizer


class _Markers(NamedTuple):
    """The tokens before the prefix, the suffix and the middle."""

    prefix: str
    suffix: str
    middle: str


_FORMATS = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen Coder, CodeGemma
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code
    _Markers("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek Coder
)
# A middle may end with one of these instead of the model's end token.
_ENDINGS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


def with_suffix(request: GenerateRequest, suffix: str, tokenizer: Tokenizer) -> GenerateRequest:
    """Return the request for the text between its prompt and `suffix`."""
    markers = next((each for each in _FORMATS if None not in map(tokenizer.token_id, each)), None)
    if markers is None:
        raise Unsupported("suffix", "this model's tokenizer has no known fill-in-the-middle tokens")
    if request.echo or not isinstance(request.prompt, str):
        raise Invalid("`suffix` needs a `prompt` that is text, and no `echo`", "suffix")
    ending_ids = {id for id in map(tokenizer.token_id, (*markers, *_ENDINGS)) if id is not None}
    return replace(
        request,
        prompt=f"{markers.prefix}{request.prompt}{markers.suffix}{suffix}{markers.middle}",
        stop_ids=request.stop_ids if request.ignore_eos else request.stop_ids | ending_ids,
    )
