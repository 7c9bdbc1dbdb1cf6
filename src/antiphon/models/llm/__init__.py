"""Text checkpoints of the Llama, Qwen2, Qwen3 and Qwen3-MoE families."""

ROLE = "text_model"
KINDS = ("llama", "qwen2", "qwen3", "qwen3_moe")
