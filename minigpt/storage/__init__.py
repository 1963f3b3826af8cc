"""Checkpoints, Hugging Face models and the loss history. No tinygrad."""
