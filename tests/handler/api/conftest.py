import pytest

from tests.handler.input_pipeline import InputPipeline

TEMPLATE = (
    "{{ tools | tojson }} <tool_call>{{ reasoning_effort }}{% for m in messages %}"
    "[{{ m.role }}]{{ m.reasoning }}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<think>\n{{ '</think>' if enable_thinking is false }}{% endif %}"
)


@pytest.fixture(scope="session")
def thinker(tokenizer):
    """The pipeline of a model that reasons and calls tools, and whose prompt shows all of a conversation."""
    return InputPipeline(tokenizer, facts={"chat_template": TEMPLATE})
