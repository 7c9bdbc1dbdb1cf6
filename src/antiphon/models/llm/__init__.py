"""Text checkpoints of the Llama, Qwen2, Qwen3 and Qwen3-MoE families."""
