"""JSON schemas as callers write them: read into one form, loosened for the grammar, and checked on the answer."""
