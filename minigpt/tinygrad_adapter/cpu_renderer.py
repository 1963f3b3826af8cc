"""Configures tinygrad's CPU device to declare BF16 values as their bits.

For a conditional `__bf16`, as in a concatenation, clang calls `__truncsfbf2`. libgcc before 13 lacks it, so
the kernel fails to load. tinygrad computes BF16 in FP32 anyway, and other kernels' sources are unchanged.
"""

import struct
from typing import Any

from tinygrad import Device, UOp, dtypes
from tinygrad.dtype import float_to_bf16
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.uop.ops import PatternMatcher, UPat


def _render_bits(constant: UOp) -> str:
    return f"((unsigned short){int.from_bytes(struct.pack('>f', float_to_bf16(constant.val))[:2]):#x})"


class Bfloat16BitsRenderer(ClangRenderer):
    type_map = ClangRenderer.type_map | {dtypes.bfloat16: "unsigned short"}
    string_rewrite = (
        PatternMatcher([(UPat.cvar("constant").cast(dtypes.bfloat16), _render_bits)])
        + ClangRenderer.string_rewrite
    )


def install_renderer() -> None:
    device: Any = Device["CPU"]
    device.renderers = [Bfloat16BitsRenderer]
