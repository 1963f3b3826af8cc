"""The `minigpt` command, and the exit statuses that it shares with `minigpt-bench`."""
