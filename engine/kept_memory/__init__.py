"""Memory that outlives an engine, for its weights and its KV cache: memfds on a CPU, CUDA VMM on a GPU."""
