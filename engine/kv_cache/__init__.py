"""The paged KV cache: what each layer stores, the page tables, the prefix cache, and the memory itself."""
