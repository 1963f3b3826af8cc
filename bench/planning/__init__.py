"""Expands options into a list of cases."""
