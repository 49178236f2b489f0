"""The error that ends a start, and the messages that `deploy` shares with the engine."""

FP8_NEEDS_A_GPU = "an FP8 KV cache needs a GPU: unset KV_CACHE_DTYPE, or try it slowly with --attention-backend gather"
CUDNN_NEEDS_HOPPER = "it needs a GPU of compute capability 9 or 10, such as an H100 or a B200"
CANNOT_READ_FP8 = "it cannot read the FP8 that --kv-cache-dtype asks for"


class StartError(Exception):
    """A start that cannot succeed as it was asked for. The message is one line, written for the user."""
