"""SmolVLM: a SigLIP encoder in front of a Llama decoder."""
