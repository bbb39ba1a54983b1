"""What the vLLM connector and the SGLang backend have in common."""
