"""The schedule search behind `minigpt-bench tune`. It proposes schedules, and a worker measures them."""
