"""SmolVLM: a SigLIP encoder in front of a Llama decoder."""

ROLE = "vision_model"
KINDS = ("idefics3", "smolvlm")
