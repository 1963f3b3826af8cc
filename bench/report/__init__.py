"""Tables, plots and pages, all derived from `results.json`."""
