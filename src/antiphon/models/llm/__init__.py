"""Text checkpoints of the Llama, SmolLM3, Qwen2, Qwen3 and Qwen3-MoE families."""

ROLE = "text_model"
KINDS = ("llama", "smollm3", "qwen2", "qwen3", "qwen3_moe")
