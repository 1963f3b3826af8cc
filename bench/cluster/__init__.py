"""Runs timing groups on the hosts of a Dask cluster. It needs the `cluster` extra."""
