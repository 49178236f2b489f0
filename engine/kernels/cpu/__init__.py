"""Compiled kernels for x86 CPUs. They are built at install where there is a compiler; without them torch does the work.

Each sums in an order that does not depend on what else is in the step, so a token's logits are the same in any batch.
"""
