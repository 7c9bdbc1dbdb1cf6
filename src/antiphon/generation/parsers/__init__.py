"""Takes a model's output apart into reasoning, text and tool calls."""
