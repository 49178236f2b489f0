"""What the handler needs to know of a model: its special tokens, chat templates and sampling defaults."""

from msgspec import Struct

from mainstay.engine.protocol.vision import AnyFamily


class ModelInfo(Struct, frozen=True):
    """A model's facts, read once when it is fetched."""

    sha: str | None
    pipeline_tag: str | None
    vocab_size: int
    eos_ids: frozenset[int]
    chat_template: str | None
    special_tokens: dict[str, str]
    tool_template: str | None = None  # where the model has another for conversations with tools
    quantization: str | None = None
    model_impl: str = "native"  # or "transformers"
    sampling: dict[str, float] = {}  # the checkpoint's defaults, by the names of `Sampling`'s fields
    greedy: bool = False  # the checkpoint says `do_sample: false`
    end_markers: tuple[str, ...] = ()  # what the templates end a turn with, where that is no single token
    image_placeholder: str = ""  # the text that stands for one image in a prompt; "" if the model is served without
    no_images_reason: str = ""  # why it is, if it has a vision tower
    image_family: AnyFamily | None = None  # what gives an image's tokens
