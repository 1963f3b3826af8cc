"""Selects tinygrad's device, and moves data to and from it."""
