"""From a request's body to token ids: chat templates, tokenizing, structured output and validation."""
