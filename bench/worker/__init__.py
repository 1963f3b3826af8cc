"""Code that runs only in a worker process. No other package imports it."""
