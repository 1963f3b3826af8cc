"""Text files and tokenizers. No tinygrad."""
