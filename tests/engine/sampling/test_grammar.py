import threading
import weakref
from concurrent.futures import Future
from functools import partial

import pytest
from llguidance import LLMatcher, LLTokenizer

from bench.server import wait_for
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.messages import ActiveRequests, Cancel, Failure, Sampling
from mainstay.engine.sampling import grammar as guides
from tests.engine.checkpoints import load, real_engine
from tests.engine.fakes import drain, expected, fake_engine, ids, run, submit


def test_a_grammar_that_is_slow_to_compile_holds_up_nobody_and_is_not_taken_for_starved():
    engine, futures = fake_engine(clock=iter(range(10**6)).__next__), []
    engine.grammars.compile = lambda request: futures.append(Future()) or futures[-1]
    engine.connect(0)
    slow, leaving, free = submit([1], 5, grammar="a"), submit([2], 5, grammar="b"), submit([3], 20)
    engine.receive(0, [slow, leaving, free, Cancel(leaving.ticket)])
    events = drain(engine)
    assert (ids(events), futures[1].cancelled()) == (expected(free), True)
    assert all(slow.ticket in each.held for each in events[1:] if isinstance(each, ActiveRequests))
    futures[0].set_result(None)
    assert ids(drain(engine)) == expected(slow)


@pytest.fixture
def guided(tiny, tokenizer):
    decoder, eos = load(tiny), frozenset({tokenizer.eos_token_id})
    settings = EngineConfig(decoder.config, [], 1, 1, 0, 1, tokenizer_file=str(tiny / "tokenizer.json"), eos_ids=eos)
    compiler = guides.compiler_for(settings)

    def compiled(request):
        future = compiler(request)
        future.result()
        return future

    def make(**options):
        engine = real_engine(decoder, **options)
        engine.grammars.compile = compiled
        return engine

    return make


def test_a_guide_outlasts_overlap_preemption_and_a_resume(guided, tokenizer):
    grammar = "start: /[0-9]{9}(🦊é){3}[a-f]{9}/"
    requests = [submit([5], 60, Sampling(1.0, seed=seed), grammar=grammar, stop_ids={2}) for seed in range(3)]
    wanted = [ids(events) for events in run(guided(), *requests)]
    assert all("🦊é" * 3 in tokenizer.decode(each) and each[-1] == 2 for each in wanted)
    assert [ids(events) for events in run(guided(pages=16, page_tokens=4, overlap=True), *requests)] == wanted
    requests[0].tokens += wanted[0][:10]  # which ends inside a character
    assert ids(run(guided(), requests[0])[0]) == wanted[0][10:]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_grammar_that_outgrows_its_limits_fails_alone_and_never_goes_on_unconstrained(
    guided, monkeypatch, tokenizer, overlap
):
    monkeypatch.setattr(guides, "LLParserLimits", partial(guides.LLParserLimits, max_lexer_states=30))
    bad, good = run(guided(overlap=overlap), submit([5], 90, grammar="start: /[0-9]{80}/"), submit([5], 90))
    assert (type(bad[-1]), bad[-1].of_constraint) == (Failure, True)
    assert ("constraint could not be followed" in bad[-1].message, tokenizer.decode(ids(bad)).isdigit()) == (True, True)
    assert len(ids(good)) == 90


@pytest.fixture
def compiles(tiny, tokenizer, monkeypatch):
    """A compiler, the grammars that it has begun on, and an event without which it finishes no large one."""
    begun, release = [], threading.Event()

    def compile(tokenizer, grammar, **options):
        begun.append(grammar)
        assert len(grammar) <= 2 * guides.LARGE_CHARACTERS or release.wait(60)
        return LLMatcher(tokenizer, grammar, **options)

    monkeypatch.setattr(guides, "LLMatcher", compile)
    yield guides.GrammarCompiler(LLTokenizer((tiny / "tokenizer.json").read_text(), eos_token=[2])), begun, release
    release.set()


def test_a_call_s_grammar_is_compiled_once_and_small_ones_do_not_wait_for_large(compiles, tokenizer):
    compiler, begun, release = compiles
    large, small = "start: /[0-9]{3}x/" + " " * 159_000, "start: /[a-f]/"
    middling = small + " " * guides.LARGE_CHARACTERS
    answers = [compiler(submit([5], 9, grammar=large, group=call)) for call in range(1, 9) for _ in range(24)]
    for leaving in answers[-24:]:
        leaving.cancel()
    for smaller in (small, middling):
        assert compiler(submit([5], 9, grammar=smaller)).result(30).error == ""
    release.set()
    first, second, *_ = [each.result(60) for each in answers[:-24]]
    assert compiler(submit([5], 9, grammar=large, group=1)).result(60).error == ""
    assert sorted(begun) == [large] * 7 + [small, middling]
    fresh = second.allowed([5])
    assert first.allowed([5, *tokenizer.encode("123")]) != fresh == second.allowed([5])


def test_a_grammar_is_kept_between_a_call_s_turns_but_not_for_ever(compiles):
    compiler, begun, _ = compiles

    def begin(call):
        return compiler(submit([5], 9, grammar=f"start: /{call}/", group=call)).result(60)

    def take_turn(call):
        guide = weakref.ref(begin(call))
        wait_for(lambda: guide() is None)

    running = begin(1)
    for call in range(2, 20):
        take_turn(call)
        take_turn(call)
    del running
    take_turn(1)
    assert len(begun) == 19
    take_turn(2)
    assert len(begun) == 20
