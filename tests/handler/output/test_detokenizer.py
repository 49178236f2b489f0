import random
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, processors

from bench.schemas import grammar_of
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.errors import BadConstraint, Dropped, Overloaded, TemplateFailed
from mainstay.handler.input.chat_template import ChatTemplate
from mainstay.handler.input.tokenizer import CHARACTERS_A_TOKEN, LARGE_CHARACTERS, MAX_LARGE_TOKENIZE_CALLS, Tokenizer
from mainstay.handler.output.detokenizer import Detokenizer
from mainstay.handler.output.stop import StopStrings

LARGE_IDS = LARGE_CHARACTERS // CHARACTERS_A_TOKEN
quick = settings(deadline=None, derandomize=True, database=None)
texts = st.text("ab 🦊é숲\n\u2028", min_size=1, max_size=20)


def wrap(tokenizer, template=None):
    return Tokenizer(tokenizer, ModelInfo(None, None, tokenizer.get_vocab_size(), frozenset(), template, {}))


@pytest.fixture(scope="module")
def byte_level(tokenizer):
    return wrap(tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()))


@pytest.fixture(scope="module")
def sentencepiece():
    """Llama 2's kind: a BOS, a space that belongs to the next word, and single bytes for rare characters."""
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    made = tokenizers.Tokenizer(
        models.BPE({piece: id for id, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    made.add_special_tokens(["<s>"])
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    made.enable_truncation(3)
    return wrap(made)


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_pieces_join_to_the_text_wherever_the_prompt_ends(kind, request):
    tokenizer = request.getfixturevalue(kind)

    @settings(quick, max_examples=1000)
    @given(texts, st.data())
    def check(text, data):
        ids = tokenizer.encode("a" + text, add_special_tokens=False)
        cut = data.draw(st.integers(1, len(ids)))
        detokenizer = Detokenizer(tokenizer.decode, ids[:cut])
        whole = max(tokenizer.decode(ids[:end]).rstrip("\ufffd") for end in range(cut + 1))
        assert whole + "".join(map(detokenizer.add, ids[cut:])) == "a" + text

    check()


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_broken_bytes_at_the_end_of_a_prompt_are_no_part_of_the_answer(kind, request):
    tokenizer = request.getfixturevalue(kind)
    start = tokenizer.encode("a\n", add_special_tokens=False)

    def ids_of(text):
        return tokenizer.encode("a\n" + text, add_special_tokens=False)[len(start) :]

    fox = ids_of("🦊")
    for broken in (fox[:1], fox[:-1], fox[-1:], fox[-1:] * 20, ids_of("\ufffd"), ids_of("\ufffd" * 9)):
        for answer in ("b", " a b", "🦊", "é\n숲"):
            detokenizer = Detokenizer(tokenizer.decode, start + broken)
            assert "".join(map(detokenizer.add, ids_of(answer))) == answer


def test_bytes_that_are_no_character_read_as_the_tokenizer_reads_them(byte_level):
    rng = random.Random(0)
    for _ in range(200):
        ids = rng.choices(range(17, 400), k=30)
        detokenizer = Detokenizer(byte_level.decode, [81])
        assert "".join(map(detokenizer.add, ids)) == byte_level.decode(ids).rstrip("\ufffd")


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_a_long_run_of_such_bytes_costs_no_more_with_each(kind, request):
    tokenizer, windows = request.getfixturevalue(kind), []
    [letter] = tokenizer.encode("b", add_special_tokens=False)[-1:]
    fox = tokenizer.encode("🦊", add_special_tokens=False)

    def decode(ids):
        windows.append(len(ids))
        return tokenizer.decode(ids)

    for count in range(500, 560):
        ids = [fox[-1]] * count + [letter, *fox, letter]
        detokenizer = Detokenizer(decode, [letter])
        assert "b" + "".join(map(detokenizer.add, ids)) == tokenizer.decode([letter, *ids])
    assert max(windows) < 100


def test_truncation_keeps_the_end_and_the_bos(sentencepiece):
    whole = sentencepiece.encode("a b a b")
    assert len(whole) == 7
    assert sentencepiece.encode("a b a b", truncate=4) == [0, *whole[-3:]]
    assert sentencepiece.encode("a b a b", truncate=1) == whole[-1:]


@settings(quick, max_examples=1000)
@given(
    st.lists(st.text("ab,", max_size=4), max_size=8),
    st.lists(st.text("ab,", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_stop_strings_do_not_depend_on_where_tokens_end(pieces, stops, keep):
    text = wanted = "".join(pieces)
    for end in range(len(text) + 1):
        if matched := [stop for stop in stops if text[:end].endswith(stop)]:
            wanted = text[: end if keep else end - max(map(len, matched))]
            break
    matcher, shown = StopStrings(tuple(stops), keep), ""
    for piece in pieces:
        shown += matcher.add(piece)
        if matcher.matched:
            break
    assert shown + matcher.held_back() == wanted


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__.upper() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_says_why(template, message):
    with pytest.raises(TemplateFailed, match=message):
        ChatTemplate(wrap(tokenizers.Tokenizer(models.BPE()), template).model_info, "auto").render(
            [{"role": "user", "content": "x"}], [], True, False, {}
        )


def test_a_tokenizer_that_llguidance_cannot_read_loses_only_constraints():
    words = wrap(tokenizers.Tokenizer(models.WordLevel({"ebb": 0, "flood": 1}, "ebb")))
    assert (words.token_text(1), words.special_id("<think>")) == ("flood", None)
    with pytest.raises(BadConstraint, match="this model's tokenizer"):
        grammar_of({"const": "ebb"}, words)


def test_while_a_large_text_has_its_turn_those_who_leave_or_are_too_many_do_not_wait(sentencepiece):
    turn_ends = Event()
    sentencepiece._text_lanes._lanes[0].submit(turn_ends.wait, 60)
    with pytest.raises(Dropped):
        sentencepiece.encode("a" * (LARGE_CHARACTERS + 1), should_abort=lambda: True)
    with ThreadPoolExecutor(MAX_LARGE_TOKENIZE_CALLS + 1) as pool:
        asked = [
            pool.submit(sentencepiece.token_spans, [2] * (LARGE_IDS + 1)) for _ in range(MAX_LARGE_TOKENIZE_CALLS + 1)
        ]
        first = next(as_completed(asked))
        turn_ends.set()
    assert isinstance(first.exception(), Overloaded)
    assert [each.result().count(b'"id":2') for each in asked if each is not first] == [
        LARGE_IDS + 1
    ] * MAX_LARGE_TOKENIZE_CALLS
