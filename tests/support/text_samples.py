"""A text with multi-byte characters and mixed whitespace."""

SAMPLE = "Café — naïve “quotes”.\n\n  It's 日本語 and 🙂,\ttabbed.\n" * 20
