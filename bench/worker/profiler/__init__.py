"""Collects kernel profiles and measures rooflines."""
