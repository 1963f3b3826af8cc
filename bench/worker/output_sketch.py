"""Reduces a step's outputs to a few random projections, which keep their distances and reveal no values."""

import math

import numpy as np

from bench.schema.results import OutputSketch

_PROJECTION_COUNT = 16
_ROW_LENGTH = 1024


def sketch_output(output: np.ndarray, tolerance: float) -> OutputSketch:
    values = output.ravel()
    is_finite = np.isfinite(values)
    padded = np.zeros(math.ceil(values.size / _ROW_LENGTH) * _ROW_LENGTH)
    np.copyto(padded[: values.size], values, where=is_finite)
    rng = np.random.RandomState(0)  # unlike a Generator, its stream is fixed across NumPy's releases
    rows = padded.reshape(-1, _ROW_LENGTH)
    columns = np.einsum("r,rc->c", rng.standard_normal(len(rows)), rows)  # no BLAS, whose threads would wake
    projections = np.einsum("pc,c->p", rng.standard_normal((_PROJECTION_COUNT, _ROW_LENGTH)), columns)
    rounded = [float(f"{value:.8g}") for value in np.nan_to_num(projections)]
    return OutputSketch(list(output.shape), rounded, int(values.size - is_finite.sum()), tolerance)
