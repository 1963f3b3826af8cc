"""The CPU's BF16 dot product, which multiplies pairs of BF16 values and accumulates them in FP32.

A pair that is adjacent along a matmul's depth is held in one FP32 lane, so packing moves it like a float.
"""

from tinygrad import dtypes

from minigpt.kernels.builder import Int, Memory, Value
from minigpt.kernels.cpu.target import Cpu

# By CPU feature and lane count: the instruction, and the constraint for its registers.
_INSTRUCTIONS = {
    ("avx512_bf16", 16): ("vdpbf16ps %2, %1, %0", "v"),
    ("bf16", 4): (r".arch_extension bf16\nbfdot %0.4s, %1.8h, %2.8h", "w"),
}


def find_dot_instruction(cpu: Cpu) -> tuple[str, str] | None:
    if "amx_bf16" in cpu.features:  # these CPUs run it at half the rate of their FP32 multiply-add
        return None
    return next(
        (row for (name, lanes), row in _INSTRUCTIONS.items() if name in cpu.features and lanes == cpu.lanes),
        None,
    )


def add_pair_products(cpu: Cpu, total: Value, a: Value, b: Value) -> Value:
    instruction = find_dot_instruction(cpu)
    assert instruction
    text, constraint = instruction
    statement = f'__asm__("{text}" : "+{constraint}"(sum) : "{constraint}"({{1}}), "{constraint}"({{2}}))'
    expression = "({{ __auto_type sum = {0}; " + statement + "; sum; }})"
    return total.k.emit_intrinsic(expression, total, a, b, dtype=dtypes.float, lanes=total.lanes)


def load_adjacent_pairs(source: Memory, index: Int, lanes: int) -> Value:
    halves = source.load_raw(index, 2 * lanes)
    return source.k.emit_intrinsic(
        f"__builtin_bit_cast(float{lanes}, {{0}})", halves, dtype=dtypes.float, lanes=lanes
    )


def load_strided_pairs(source: Memory, index: Int, stride: int, lanes: int) -> Value:
    """Pair each element with the one `stride` after it."""
    low, high = (source.load_raw(index + offset, lanes).cast(dtypes.uint) for offset in (0, stride))
    return (low ^ (high << 16)).bitcast(dtypes.float)
