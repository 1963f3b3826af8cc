"""The host's hardware, compilers and cache directory. No tinygrad."""
