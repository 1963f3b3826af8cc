"""Timeouts that only a hung test reaches, even on a loaded machine with an empty kernel cache."""

SUBPROCESS_TIMEOUT_S = 600
TEST_TIMEOUT_S = 900
