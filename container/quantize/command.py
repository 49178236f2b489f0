"""`mainstay quantize`: its arguments, and the checks that run before the hours of work begin."""

import argparse
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from mainstay.container.config import values
from mainstay.container.config.arguments import model_source
from mainstay.container.config.settings import Settings
from mainstay.container.quantize import output
from mainstay.engine.checkpoint import model_files, resolve, weight_files
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig

GROUP_SIZES = (128, 64, 32)


def _count(minimum: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        try:
            return values.integer(minimum)(text)
        except ValueError as rule:
            raise argparse.ArgumentTypeError(f"must be {rule}") from None

    return read


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mainstay quantize", description="Make a 4-bit AWQ checkpoint.", allow_abbrev=False
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="A Hub id, a folder, a tar archive, or an s3:// prefix or archive")
    add("out", metavar="OUT", type=Path, help="A new or empty folder")
    add("--calibration", metavar="FILE", type=Path, required=True, help="UTF-8 text like what the model will see")
    add("--samples", metavar="N", type=_count(1), default=128, help="The most samples to take from it. Default: 128")
    add("--sample-tokens", metavar="N", type=_count(2), default=512, help="The length of each. Default: 512")
    add("--group-size", type=int, choices=GROUP_SIZES, help="Inputs that share a scale. Unset: the largest that fits")
    add("--revision", help="The Hub branch, tag or commit")
    return parser


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _quantize(arguments)
    except (StartError, OSError, MemoryError, RuntimeError) as error:  # torch runs out of memory with the last
        print(f"mainstay quantize: {' '.join(str(error).split()) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("mainstay quantize: interrupted, and nothing was written", file=sys.stderr)
        return 130
    print(f"Wrote {arguments.out}")
    return 0


def _quantize(arguments: argparse.Namespace) -> None:
    text = _calibration_text(arguments.calibration)
    with output.whole_or_absent(arguments.out.expanduser()) as staging:
        from mainstay.container.quantize import autoawq
        from mainstay.engine.checkpoint import hf_config  # these take seconds to import
        from mainstay.engine.models import families

        settings = Settings(model_id=arguments.model, revision=arguments.revision)
        source = resolve.locate(model_source(settings))
        for folder in source.folders:  # transformers would add even an adapter that is merged already
            model_files.refuse_adapter(folder, "`mainstay quantize`")
        config = hf_config.read_config(source.folder)
        autoawq.check(source.folder, config)
        model_config = families.describe(config)
        group = group_size(model_config, arguments.group_size)
        tokenizer = hf_config.read_tokenizer(source, config)[0]
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        calibration = samples(ids, arguments.samples, min(arguments.sample_tokens, model_config.context_tokens))
        weight_files.fetch(source)
        output.check_room(staging, model_config)
        print(
            f"Groups of {group}, calibrated on {len(calibration)} samples of {len(calibration[0])} tokens",
            file=sys.stderr,
        )
        autoawq.quantize(source.folder, staging, group, calibration)


def _calibration_text(file: Path) -> str:
    try:
        return file.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise StartError(f"{str(file)!r} is not UTF-8 text") from None


def group_size(model_config: ModelConfig, asked: int | None) -> int:
    """Return the group size that was asked for, or else the largest that divides all the model's widths."""
    widths = sorted({model_config.hidden_size, model_config.heads * model_config.head_size, model_config.mlp_size})
    fitting = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]
    if fitting and asked in (None, *fitting):
        return asked or fitting[0]
    advice = f": use {fitting[0]}" if fitting else ""
    raise StartError(f"groups of {asked or GROUP_SIZES[-1]} do not divide the model's widths, {widths}{advice}")


def samples(ids: list[int], max_samples: int, tokens: int) -> list[list[int]]:
    """Cut calibration samples from all over the text, since a file often has one kind of text after another."""
    if not (count := min(max_samples, len(ids) // tokens)):
        raise StartError(
            f"the calibration text has {len(ids)} tokens, fewer than one sample of {tokens}:"
            " give more, or lower --sample-tokens"
        )
    stride = len(ids) // count
    return [ids[start : start + tokens] for start in range(0, count * stride, stride)]
