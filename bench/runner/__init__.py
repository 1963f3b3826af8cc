"""Starts workers, schedules their samples and records the results."""
