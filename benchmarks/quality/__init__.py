"""Is the output right: word errors, perplexity and valid schemas."""
