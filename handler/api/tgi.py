"""TGI's own format: `inputs` and `parameters` in, `generated_text` out."""

from statistics import fmean

from msgspec import UNSET, UnsetType

from mainstay.handler.api import parameter_aliases
from mainstay.handler.api.base import Dialect, Json, convert, plain_grammar, sampling
from mainstay.handler.api.cache_keys import Names
from mainstay.handler.api.common_parameters import CommonParameters
from mainstay.handler.errors import Invalid, RequestError
from mainstay.handler.generation.context import Choice, RequestContext
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.tokenizer import Vocabulary
from mainstay.handler.input.validation import check_ids, require
from mainstay.handler.output.processor import TokenOutput


class Parameters(CommonParameters):
    max_new_tokens: int | UnsetType | None = UNSET  # an explicit null asks for all the room that is left
    return_full_text: bool | None = None
    truncate: int | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: int | None = None

    @property
    def effective_temperature(self) -> float:
        """Any parameter that shapes a draw turns sampling on, whatever `do_sample` says."""
        shaped = self.top_k or self.min_p or {self.temperature, self.top_p, self.typical_p} - {None, 1}
        if not (self.do_sample or shaped):
            return 0.0
        return 1.0 if self.temperature is None else self.temperature


class GenerateBody(Names):
    inputs: str | list[int]
    parameters: Parameters | None = None
    stream: bool | None = None


def _read(body: Json) -> GenerateBody:
    """Return the body with all of its parameters in `parameters`."""
    found, own = parameter_aliases.gather(body, Parameters.__struct_fields__), body.get("parameters")
    if own is None:
        found.setdefault("do_sample", True)
    elif "max_new_tokens" in own:
        found.setdefault("max_new_tokens", None)
    return convert(body | {"parameters": found}, GenerateBody)


class Generate(Dialect):
    """`/generate`"""

    keep_alive = b":\n\n"
    refuses_inside_stream = True

    def __init__(self, call: RequestContext, body: Json) -> None:
        self.stream = self._streams(body)
        self.span = "generate_stream" if self.stream else "generate"
        self._call = call
        self._body = body

    def asks(self) -> list[GenerateRequest]:
        body = _read(self._body)
        given = self._given = body.parameters or Parameters()
        samples = self._samples(given)
        if self.stream and given.decoder_input_details:
            raise Invalid("`decoder_input_details` == true is not supported when streaming tokens")
        require(given.top_k is None or given.top_k > 0, "top_k", "must be strictly positive", given.top_k)
        require((given.seed or 0) >= 0, "seed", "must be >= 0", given.seed)
        self._details = bool(given.details or given.decoder_input_details)
        default = self._call.service.settings.default_max_new_tokens
        ask = GenerateRequest(
            prompt=body.inputs,
            prompt_field="inputs",
            limit_field="max_new_tokens",
            truncate_field="truncate",
            truncate=given.truncate,
            max_new_tokens=None if given.max_new_tokens is UNSET else given.max_new_tokens,
            default_new_tokens=default if given.max_new_tokens is UNSET else None,
            sampling=sampling(
                temperature=given.effective_temperature,
                top_k=given.top_k,
                top_p=given.top_p,
                typical_p=given.typical_p,
                min_p=given.min_p,
                repetition_penalty=given.repetition_penalty,
                presence_penalty=given.presence_penalty,
                share_penalty=given.frequency_penalty,
                logprobs=self.stream or self._details or samples > 1,
                top_tokens=given.top_n_tokens,
            ),
            seed=given.seed,
            add_special_tokens=given.add_special_tokens is not False,
            keep_stop=given.include_stop_str_in_output is not False,
            score_prompt=bool(given.decoder_input_details),
            samples=samples,
            **given.ask_fields(),
            **plain_grammar(given.constraint()),
        )
        return [ask]

    def reply(self) -> Json | list[Json]:
        runs = sorted(self._call.runs, key=lambda run: -fmean(piece.logprob for piece in run.answer.pieces))
        reply: Json = {"generated_text": self._generated_text(runs[0])}
        if self._details:
            reply["details"] = self._all_details(runs[0])
            if others := [{"generated_text": self._generated_text(run)} | self._all_details(run) for run in runs[1:]]:
                reply["details"]["best_of_sequences"] = others
        return reply

    def events(self, run: Choice, piece: TokenOutput) -> list[Json]:
        event = {"index": len(run.answer.pieces), "token": self._token(piece), "generated_text": None, "details": None}
        if self._given.top_n_tokens:
            event["top_tokens"] = self._top_tokens(piece)
        if piece.finish:
            details = self._summary(run) | {"input_length": len(run.job.prompt_ids)} if self._details else None
            event |= {"generated_text": self._generated_text(run), "details": details, "timings": self._call.timings()}
        return [event]

    @staticmethod
    def error(error: RequestError) -> tuple[Json, int]:
        return {"error": str(error), "error_type": error.error_type}, error.status

    def _streams(self, body: Json) -> bool:
        return False

    def _full_text_by_default(self) -> bool:
        return False

    @property
    def _vocabulary(self) -> Vocabulary:
        return self._call.service.vocabulary

    def _samples(self, given: Parameters) -> int:
        samples, most = 1 if given.best_of is None else given.best_of, self._call.service.settings.max_best_of
        if samples == 1:
            return 1
        if self.stream:
            raise Invalid("`best_of` != 1 is not supported when streaming tokens")
        if most == 1:
            raise Invalid("`best_of` != 1 is not allowed for this endpoint")
        require(0 < samples <= most, "best_of", f"must be > 0 and <= {most}", samples)
        if not given.effective_temperature:
            raise Invalid("you must use sampling when `best_of` is > 1")
        if given.seed is not None:
            raise Invalid("`seed` must not be set when `best_of` > 1")
        return samples

    def _generated_text(self, run: Choice) -> str:
        full, prompt = self._given.return_full_text, run.job.ask.prompt
        if not (self._full_text_by_default() if full is None else full):
            return run.answer.text
        return (prompt if isinstance(prompt, str) else self._vocabulary.decode(prompt)) + run.answer.text

    def _summary(self, run: Choice) -> Json:
        finish = "stop_sequence" if run.answer.unfinished else run.answer.finish  # a stop token is no end of its own
        return {"finish_reason": finish, "generated_tokens": len(run.answer.pieces), "seed": run.job.seed}

    def _all_details(self, run: Choice) -> Json:
        pieces = run.answer.pieces
        details = self._summary(run) | {"prefill": self._prefill(run), "tokens": list(map(self._token, pieces))}
        return details | {"top_tokens": list(map(self._top_tokens, pieces))} if self._given.top_n_tokens else details

    def _token(self, piece: TokenOutput) -> Json:
        text = self._vocabulary.decode([piece.id]) if piece.special else piece.text
        return {"id": piece.id, "text": text, "logprob": piece.logprob, "special": piece.special}

    def _top_tokens(self, piece: TokenOutput) -> list[Json]:
        special = self._vocabulary.special_ids
        return [self._spelled(id, logprob) | {"special": id in special} for id, logprob in piece.top]

    def _prefill(self, run: Choice) -> list[Json]:
        if not self._given.decoder_input_details:
            return []
        logprobs = [None, *(run.entry.prompt_scores.logprobs if run.entry.prompt_scores else [])]
        return [self._spelled(id, logprob) for id, logprob in zip(run.job.prompt_ids, logprobs, strict=True)]

    def _spelled(self, id: int, logprob: float | None) -> Json:
        return {"id": id, "text": self._vocabulary.decode([id]), "logprob": logprob}


class GenerateStream(Generate):
    """`/generate_stream`"""

    def _streams(self, body: Json) -> bool:
        return True


class Compatible(Generate):
    """`/` and `/invocations`, which answer as the Hub's text-generation pipeline does."""

    def reply(self) -> Json | list[Json]:
        return [super().reply()]  # type: ignore[list-item]

    def _streams(self, body: Json) -> bool:
        return parameter_aliases.streams(body)

    def _full_text_by_default(self) -> bool:
        return self._vocabulary.card.pipeline_tag in (None, "text-generation")


def tokenize(body: Json, vocabulary: Vocabulary) -> bytes:
    given = convert(body, GenerateBody)
    inputs, parameters = given.inputs, given.parameters or Parameters()
    if not isinstance(inputs, str):
        check_ids(inputs, "inputs", vocabulary)
    return vocabulary.excerpts(inputs, parameters.add_special_tokens is not False)
