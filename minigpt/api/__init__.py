"""The Python API behind the commands: load, generate, evaluate and train."""
