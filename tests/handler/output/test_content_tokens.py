"""Logprobs lie where their text does: a chat's spell its content, and a completion's have its offsets."""

import random

import pytest
import tokenizers
from transformers import LlamaTokenizer

from tests.handler.api.replies import reply_and_events
from tests.handler.input_pipeline import InputPipeline
from tests.handler.tools.families import FAMILIES
from tests.handler.tools.test_families import pipeline_of

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
TOOLS = {"tools": [{"function": {"name": "f"}}]}
CALL = '<tool_call>[{"name": "f", "arguments": {}}]</tool_call>'


@pytest.fixture(scope="module")
def pipeline(tokenizer):
    return InputPipeline(tokenizer)


@pytest.fixture(scope="module")
def llama():
    """Llama 2's kind of tokenizer, as transformers builds it."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    made = LlamaTokenizer(vocab={piece: id for id, piece in enumerate(pieces)}, merges=[("▁", "a")])
    processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    made.backend_tokenizer.post_processor = processor
    made.chat_template = (
        "<s>{% for m in messages %}{{ '[' + m.content + ']' if m.role == 'user' else m.content }}{% endfor %}"
    )
    return made


def spelled(pipeline, body, answer):
    """Return the content, and the text and logprob of each listed token, once it is seen that they spell it."""
    reply, events = reply_and_events(pipeline, CHAT | body, answer)
    [choice] = reply["choices"]
    listed, content = choice["logprobs"]["content"], choice["message"]["content"] or ""
    streamed = [event["choices"][0]["logprobs"] for event in events]
    assert [token for logprobs in streamed if logprobs for token in logprobs["content"]] == listed
    assert bytes(byte for token in listed for byte in token["bytes"]).decode(errors="replace") == content
    return content, [(token["token"], token["logprob"]) for token in listed]


@pytest.mark.parametrize(
    ("body", "answer", "tokens"),
    [
        ({}, "At noon<|im_end|>", [("At", 0), (" noon", -1)]),
        ({}, "At<|im_start|> noon", [("At", 0), (" noon", -2)]),
        ({"stop": "on today"}, "At noon today", [("At", 0), (" no", -1)]),
        ({"stop": "on today"}, "At noon then", [("At", 0), (" noon", -1), (" then", -2)]),
        ({"stop": "no", "include_stop_str_in_output": True}, "At noon", [("At", 0), (" no", -1)]),
        ({}, "<think>think</think>think", [("think", -7)]),
        ({}, "<think>Hm", []),
        (TOOLS, f"At noon\n{CALL}<|im_end|>", [("At", 0), (" noon", -1)]),
        (TOOLS, f"{CALL}<|im_end|>", []),
    ],
    ids=str,
)
def test_only_the_content_s_tokens_are_listed(pipeline, body, answer, tokens):
    assert spelled(pipeline, body, answer)[1] == tokens


def test_any_answer_is_spelled_wherever_it_is_cut(pipeline):
    rng = random.Random(0)
    words = ["a", " b", "\n", " ", "é", "🦊", "숲", "<", "<think>", "</think>", CALL, "<|im_start|>", "\ufffd"]
    for _ in range(150):
        ids = pipeline.tokenizer.encode("".join(rng.choices(words, k=8)))
        body = rng.choice([{}, TOOLS]) | {"stop": rng.choice(["b\n", "🦊a", "<t", " é"])}
        spelled(pipeline, body, ids[: rng.randint(1, len(ids))])


def test_gpt_oss_s_messages_are_spelled_with_the_line_break_that_joins_them():
    family = FAMILIES["gpt-oss"]
    turn = family.thought % "Hm" + "<|channel|>commentary<|message|>Well<|end|><|start|>assistant" + family.answer % "é"
    assert spelled(pipeline_of("gpt-oss"), {}, turn + family.end_of_answer)[0] == "Well\né"


@pytest.mark.parametrize("stop", [[], [" 5, x"], [" 6"]])
def test_text_offsets_do_not_wait_for_a_stop_string(pipeline, stop):
    body = {"prompt": "1, 2, 3, 4,", "stop": stop, "logprobs": 0}
    reply, events = reply_and_events(pipeline, body, " 5, 6,")
    offsets = reply["choices"][0]["logprobs"]["text_offset"]
    assert offsets == list(range(5 if stop == [" 6"] else 6))
    assert [offset for event in events for offset in event["choices"][0]["logprobs"]["text_offset"]] == offsets


@pytest.mark.parametrize("text", ["a b", "b a", " a", "🦊 a"])
def test_a_sentencepiece_model_s_turn_reads_as_transformers_decodes_it(llama, text):
    ids = llama.encode(text, add_special_tokens=False)
    assert llama.convert_ids_to_tokens(ids)[0].startswith("▁")
    assert spelled(InputPipeline(llama), {}, ids)[0] == llama.decode(ids)


def test_its_first_space_stays_where_it_continues_a_text_or_a_grammar_asked_for_it(llama):
    pipeline = InputPipeline(llama)
    prefilled = {"messages": [*CHAT["messages"], {"role": "assistant", "content": "b"}]}
    assert spelled(pipeline, prefilled, "a")[0] == spelled(pipeline, {"guided_choice": [" a"]}, "a</s>")[0] == " a"
    assert reply_and_events(pipeline, {"prompt": "b"}, "a")[0]["choices"][0]["text"] == " a"


@pytest.mark.parametrize(
    "body",
    [{"prompt": "a"}, {"prompt": "<s>a"}, {"inputs": "<s>[a a a]", "truncate": 3}, CHAT | {"add_special_tokens": True}],
    ids=str,
)
def test_a_prompt_has_one_bos(llama, body):
    ids = InputPipeline(llama).first(body).prompt_ids
    assert (ids[0], ids.count(llama.bos_token_id)) == (llama.bos_token_id, 1)
