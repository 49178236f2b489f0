"""Decides whether the transformers back end serves a model, and completes its `ModelConfig` if so."""

import msgspec
import structlog
from msgspec import structs

from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.models import generic
from mainstay.engine.models.transformers import sharding, skeleton, twin
from mainstay.engine.models.transformers.calls import Unsupported
from mainstay.engine.models.transformers.options import Options
from mainstay.engine.models.transformers.proof import TOLERANCE, Proof
from mainstay.engine.models.transformers.trace import trace
from mainstay.engine.protocol.model_config import ModelConfig

log = structlog.get_logger(target="engine")

# Rounding can tip a router's choice between two experts. A wrong fit is wrong with any weights.
_SEEDS = 3
_RANKS_IN_PROOF = 2


def fit(config: ModelConfig, world_size: int) -> ModelConfig:
    """Return the config with all that its ranks need to build the model, or refuse the model. It reads no weights."""
    hf_config = skeleton.parse(config.options["config_json"])
    try:
        small = generic.describe(skeleton.parse(twin.config_json_of(hf_config)))
        proofs = _prove(_traced(small, world_size=1, blocks=()))
        blocks = _blocks_that_split(small, proofs) if world_size > 1 else ()
        fitted = _traced(config, world_size, blocks)
    except Unsupported as error:
        raise generic.refusal(hf_config.model_type, str(error)) from error
    except Exception as error:
        message = " ".join(str(error).split())[:200]
        failure = (
            "needs a library that is not installed" if isinstance(error, ImportError) else "fails on a packed batch"
        )
        reason = f"its code in transformers {failure} ({type(error).__name__}: {message})"
        raise generic.refusal(hf_config.model_type, reason) from error
    log.info(
        "The model runs on the transformers back end",
        model_type=hf_config.model_type,
        split_blocks=fitted.options["split_blocks"],
    )
    return fitted


def _traced(config: ModelConfig, world_size: int, blocks: tuple[str, ...]) -> ModelConfig:
    config_json = config.options["config_json"]
    found = trace(config_json, TensorParallelRank(0, world_size), blocks)
    return structs.replace(
        config,
        options=msgspec.to_builtins(Options(config_json, found.layout, found.split_blocks)),
        rank_layers=found.shapes,
        active_weights=found.active_weights,
        block_units={block: units for block, units in config.block_units.items() if block in found.split_blocks},
    )


class _Proofs:
    """The twin's proofs, one for each seed. Each is made when it is first needed."""

    def __init__(self, small: ModelConfig) -> None:
        self._options = msgspec.convert(small.options, Options)
        self._proofs: list[Proof] = []

    def error(self, small: ModelConfig, world_size: int) -> float:
        """Return the error with the first seed that passes, or else with the last."""
        for seed in range(_SEEDS):
            if seed == len(self._proofs):
                self._proofs.append(Proof(twin.eager_net(self._options.config_json, self._options.layout.unused, seed)))
            error = self._proofs[seed].error(small, world_size)
            if error <= TOLERANCE:
                break
        return error


def _prove(small: ModelConfig) -> _Proofs:
    """Return the twin's proofs, once it has passed on one rank."""
    proofs = _Proofs(small)
    if (error := proofs.error(small, world_size=1)) > TOLERANCE:
        raise Unsupported(f"on a small twin, a packed and chunked batch differs from transformers' own by {error:.2g}")
    return proofs


def _blocks_that_split(small: ModelConfig, proofs: _Proofs) -> tuple[str, ...]:
    """Return the kinds of block that give the same logits when they are split. The others stay whole on each rank."""

    def proved(blocks: tuple[str, ...]) -> tuple[str, ...] | None:
        try:
            traced = _traced(small, _RANKS_IN_PROOF, blocks)
            is_right = proofs.error(traced, _RANKS_IN_PROOF) <= TOLERANCE
        except Exception:
            return None
        return tuple(traced.options["split_blocks"]) if is_right else None

    if (everything := proved(tuple(sharding.RULES))) is not None:
        return everything
    blocks = proved(())
    if blocks is None:
        raise Unsupported("its vocabulary cannot be split over several ranks")
    for block in sharding.RULES:
        blocks = proved((*blocks, block)) or blocks
    return blocks
