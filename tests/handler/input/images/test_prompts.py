"""From a body with images to the request that a dialect gives."""

from types import SimpleNamespace

import pytest
from transformers import TokenizersBackend

from mainstay.handler.api.routes import invocation_dialects
from mainstay.handler.errors import Invalid, TemplateFailed
from tests.handler.input.images.files import data_url, picture, saved
from tests.handler.input_pipeline import CAPACITY, InputPipeline
from tests.handler.tools.families import EOS, byte_tokenizer

PLACEHOLDER = "<see><pixels>"
TEMPLATE = """{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}\
{% for part in m.content %}{{ '<see><pixels>' if part.type == 'image' and m.role != blind else part.text | trim }}\
{% endfor %}{% endif %}{% endfor %}"""
URLS = {colour: data_url(saved(picture(colour))) for colour in ("red", "blue")}
RED, BLUE = ({"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in URLS.values())
COLOURS = {(255, 0, 0): "red", (0, 0, 255): "blue"}


def text(words):
    return {"type": "text", "text": words}


def tokenizer_with(template):
    backend = byte_tokenizer(["<see>", "<pixels>"], special=False)
    return TokenizersBackend(tokenizer_object=backend, eos_token=EOS, chat_template=template)


def request(body, template=TEMPLATE, placeholder=PLACEHOLDER):
    """Return the request for a body, how many placeholders its ids have, and the colours of its images."""
    state = InputPipeline(tokenizer_with(template), facts={"image_placeholder": placeholder})
    context = SimpleNamespace(state=state, capacity=CAPACITY, should_abort=lambda: False)
    dialect = next(dialect for dialect in invocation_dialects() if dialect.recognizes(context, body))
    with state.images.loaded(dialect(context, body).requests(), context.should_abort) as [loaded]:
        ids = state.tokenizer.encode(loaded.prompt, controls=loaded.controls)
        return loaded, ids.count(258), [COLOURS[image.getpixel((0, 0))] for image in loaded.images]


def test_parts_are_rendered_as_transformers_renders_them():
    def conversation(red, blue):
        return [
            {"role": "system", "content": [text("Look. "), blue]},
            {"role": "user", "content": [red, text(" Or "), text("this? "), blue, blue]},
            {"role": "assistant", "content": "Yes"},
            {"role": "user", "content": [red]},
        ]

    loaded, placeholders, colours = request({"messages": conversation(RED, BLUE | {"image_url": URLS["blue"]})})
    image = {"type": "image"}
    assert loaded.prompt == tokenizer_with(TEMPLATE).apply_chat_template(conversation(image, image), tokenize=False)
    assert (placeholders, colours) == (5, ["blue", "red", "blue", "blue", "red"])
    assert loaded.shared_text == "[system]Look."


def test_a_text_that_spells_the_placeholder_stays_text():
    messages = [{"role": role, "content": [text(PLACEHOLDER), RED]} for role in ("user", "assistant", "user")]
    loaded, placeholders, colours = request({"messages": messages})
    assert (loaded.prompt.count(PLACEHOLDER), placeholders, len(colours)) == (6, 3, 3)


def test_images_follow_their_messages_when_those_are_moved_or_wrapped():
    messages = [
        {"role": "user", "content": "Which?"},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look"}}]},
        {"role": "tool", "tool_call_id": "1", "content": [RED]},
        {"role": "developer", "content": [BLUE]},
    ]
    loaded, _, colours = request({"messages": messages, "tools": [{"function": {"name": "look"}}]})
    assert loaded.prompt.startswith(f"[system]{PLACEHOLDER}")
    assert loaded.prompt.endswith(f"<tool_response>{PLACEHOLDER}</tool_response>")
    assert colours == ["blue", "red"]


@pytest.mark.parametrize(
    ("template", "shown"),
    [("{% set blind = 'assistant' %}" + TEMPLATE, 1), ("{% for m in messages %}{{ m.content }}{% endfor %}", 0)],
)
def test_a_template_that_drops_an_image_is_an_error(template, shown):
    messages = [{"role": "assistant", "content": [BLUE]}, {"role": "user", "content": [RED, text(PLACEHOLDER)]}]
    with pytest.raises(TemplateFailed, match=f"shows {shown} of the 2 images; move those of `assistant`"):
        request({"messages": messages}, template)


def test_a_model_for_text_refuses_a_part_and_reads_markdown_as_text():
    with pytest.raises(Invalid, match=r"the image in `messages\[0\].content\[1\]` cannot be shown"):
        request({"messages": [{"role": "user", "content": [text("Hi"), RED]}]}, placeholder="")
    inputs = f"![]({URLS['red']})"
    loaded, _, colours = request({"inputs": inputs}, placeholder="")
    assert (loaded.prompt, colours) == (inputs, [])


def test_markdown_images_in_inputs():
    loaded, placeholders, colours = request({"inputs": f"![]({URLS['blue']})A (b)![]({URLS['red']}) ![c](d) ![]("})
    assert loaded.prompt == f"{PLACEHOLDER}A (b){PLACEHOLDER} ![c](d) ![]("
    assert (placeholders, colours) == (2, ["blue", "red"])
    for inputs, cause in [
        (f"{PLACEHOLDER}![]({URLS['red']})", "with no image"),
        ("![](harbour.png)", "image 1 in `inputs` must be a URL"),
        ("![]()" * 101, "up to 100 images"),
    ]:
        with pytest.raises(Invalid, match=cause):
            request({"inputs": inputs})
