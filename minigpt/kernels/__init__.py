"""The `tuned` kernels, written in UOps."""
