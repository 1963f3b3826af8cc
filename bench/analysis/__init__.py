"""Statistics, verdicts and findings, computed from stored results."""
