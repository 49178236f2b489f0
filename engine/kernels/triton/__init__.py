"""Triton kernels. Importing them needs Triton, so the rest of the engine does it only once they are chosen.

Whatever changes from step to step is listed under `do_not_specialize`. Triton would otherwise compile anew, in the
middle of a step, when such a number is first 1 or a multiple of 16. So one model needs one variant of each kernel.
"""
