"""A request's life in an HTTP worker, from its submission to the engine until its last token."""
