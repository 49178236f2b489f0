"""The transformers back end: runs that library's model code over our attention, experts, linears and cache.

`fit` proves and traces a model once, in the fetch process. `build` then makes each rank's `Model` from what it found.
"""

from mainstay.engine.models.transformers.model import TransformersModel as build

__all__ = ["build"]
