import pytest

from mainstay.handler.input.chat_template import ChatDefaults
from tests.handler.api.replies import reply_and_events
from tests.handler.input_pipeline import InputPipeline

TEMPLATE = (
    "{{ tone }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
USER = {"role": "user", "content": "Hi"}
PREFILLED = {"messages": [USER, {"role": "assistant", "content": "Yes"}]}


@pytest.fixture(scope="module")
def pipeline(tokenizer):
    made = InputPipeline(tokenizer, facts={"chat_template": TEMPLATE})
    made.chat_template.defaults = ChatDefaults(
        {"tone": "dry"}, continues_final_message=False, separates_reasoning=False
    )
    return made


def test_a_request_wins_over_the_defaults(pipeline):
    assert pipeline.first(PREFILLED).params.prompt == "dry[user]Hi[assistant]Yes[assistant]"
    own = {"chat_template_kwargs": {"tone": "warm"}, "continue_final_message": True}
    assert pipeline.first(PREFILLED | own).params.prompt == "warm[user]Hi[assistant]Yes"


def test_reasoning_stays_in_the_content(pipeline):
    answer = "<think>Hm.</think>Yes"
    reply, chunks = reply_and_events(pipeline, {"messages": [USER]}, answer)
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": answer}
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == answer
