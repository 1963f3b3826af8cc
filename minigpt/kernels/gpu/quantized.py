"""`matvec` on int8 weights, in the stock layout. It multiplies each weight by its scale as it loads it."""

from dataclasses import dataclass

from tinygrad import dtypes

from minigpt.kernels.builder import Int, Memory, Value
from minigpt.kernels.gpu.kernel import GpuKernel, scalars
from minigpt.kernels.gpu.matvec import matvec
from minigpt.quantization import BLOCK_SIZE


@dataclass(frozen=True, eq=False, kw_only=True)
class _QuantizedWeights(Memory):
    words: Memory  # four values in each
    scales: Memory

    def load(self, index: Int = 0, lanes: int = 1) -> Value:
        assert lanes % 4 == 0 == BLOCK_SIZE % lanes
        index = self.offset + index
        words = scalars(self.words.load(index // 4, lanes // 4))
        signed = [(((word >> shift) & 255) ^ 128) - 128 for word in words for shift in range(0, 32, 8)]
        return self.k.stack(signed).cast(dtypes.float) * self.scales.load(index // BLOCK_SIZE)


def quantized_matvec(
    k: GpuKernel,
    out: Memory,
    x: Memory,
    gain: Memory | None,
    shift: Memory | None,
    values: Memory,
    scales: Memory,
    bias: Memory | None,
    residual: Memory | None,
    gelu: bool,
) -> None:
    weight = _QuantizedWeights(k, values.uop, values.shape, words=values, scales=scales)
    matvec(k, out, x, gain, shift, weight, bias, residual, gelu)
