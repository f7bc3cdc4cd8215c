"""OpenAI's API under /v1: completions for a decoder, and embeddings for an encoder."""
