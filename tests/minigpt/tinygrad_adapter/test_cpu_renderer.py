"""Stock BF16 kernels on the CPU, against ml_dtypes."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16
from tinygrad import Tensor, dtypes

from minigpt.runtime.transfer import read

VALUES = np.random.default_rng(0).standard_normal((37, 8)).astype(bfloat16).astype(np.float32)
PADDING = (1, 2), (0, 3)
OPERATIONS = {
    "concatenate": (lambda x: x.cat(x * 2), lambda x: np.concatenate([x, x * 2])),
    "index": (lambda x: x[Tensor([3, 1])], lambda x: x[[3, 1]]),
    "select": (lambda x: (x > 0.5).where(x, -1.3), lambda x: np.where(x > 0.5, x, -1.3)),
    "pad": (lambda x: x.pad(PADDING), lambda x: np.pad(x, PADDING)),
    "pad_infinity": (
        lambda x: x.pad(PADDING, value=-math.inf),
        lambda x: np.pad(x, PADDING, constant_values=-math.inf),
    ),
    "fill": (lambda x: x.full_like(0.3), lambda x: np.full_like(x, 0.3)),
    "fill_nan": (lambda x: x.full_like(math.nan), lambda x: np.full_like(x, math.nan)),
    "maximum": (lambda x: (-x.abs()).max(0), lambda x: (-abs(x)).max(0)),
    "from_bool": (lambda x: (x < 0).cast(dtypes.bfloat16), lambda x: x < 0),
    "through_int": (lambda x: (x * 8).int().contiguous().cast(dtypes.bfloat16), lambda x: np.trunc(x * 8)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_bf16_operation_equals_reference(name):
    operation, reference = OPERATIONS[name]
    actual = operation(Tensor(VALUES).cast(dtypes.bfloat16).realize()).contiguous().realize()
    assert actual.dtype == dtypes.bfloat16
    np.testing.assert_equal(read(actual), reference(VALUES).astype(bfloat16).astype(np.float32))
