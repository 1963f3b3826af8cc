"""The model in NumPy: the baseline in float32, and the reference for verification in float64."""
