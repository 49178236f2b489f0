"""One module a wire format: into one typed request, and out of one stream of pieces."""
