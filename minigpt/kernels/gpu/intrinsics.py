"""All that differs between GPUs: shuffles, copies to shared memory, matrix loads and matrix products.

Each has a CUDA form, a Metal form, and a portable form in plain UOps. All 32 threads of a warp must reach a
shuffle, a matrix load or a matrix product together.

A fragment is an 8×8 matrix that a warp holds: two neighbours in a row for each thread.
"""

from collections.abc import Callable

from tinygrad import dtypes

from minigpt.kernels.builder import Int, Memory, Value
from minigpt.kernels.gpu.kernel import VECTOR_BYTES, WARP, Condition, GpuKernel, scalars, select_value
from minigpt.tinygrad_adapter.codegen import Ops

Fragments = list[list[Value]]  # a 16×16 matrix, as two rows of two fragments

CUDA_FUNCTIONS = """\
__device__ __forceinline__ void copy_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
    :: "r"((uint)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes) : "memory");
}
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> __device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
}
template <class T, bool transposed> __device__ __forceinline__ T load_matrices(const void* row) {
  T result; uint* r = (uint*)&result; uint at = (uint)__cvta_generic_to_shared(row);
  if (transposed) asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
    : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(at) : "memory");
  else asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
    : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(at) : "memory");
  return result;
}
"""


def _has_ptx(k: GpuKernel) -> bool:
    return not (k.gpu.metal or k.gpu.portable)


def shuffle_warp(k: GpuKernel, value: Value, lane: Value) -> Value:
    """The value as another thread of the warp has it."""
    if value.lanes > 1:
        return k.stack([shuffle_warp(k, scalar, lane) for scalar in scalars(value)])
    if k.gpu.portable:  # the emulator's threads move in lock step, so this needs no barrier
        board = k.allocate_shared(k.threads, value.dtype)
        board.store(k.thread, value)
        return board.load(k.warp * WARP + lane)
    text = "simd_shuffle({0}, (ushort){1})" if k.gpu.metal else "__shfl_sync(0xffffffffu, {0}, {1})"
    return k.emit_intrinsic(text, value, lane, dtype=value.dtype)


def copy(k: GpuKernel, shared: Memory, source: Memory, valid: Condition) -> None:
    """Start to copy 16 bytes, or if not `valid`, zeros. `source` must be a good address either way."""
    if not _has_ptx(k):
        shared.store(0, select_value(valid, source.load_raw(0, VECTOR_BYTES // source.dtype.itemsize), 0))
        return
    k.read.add(source.uop)
    size = k.coerce_operands([select_value(valid, VECTOR_BYTES, 0)])
    k.emit_intrinsic("copy_async({0}, {1}, {2})", shared.get_address(), source.get_address(), *size)


def commit_copies(k: GpuKernel) -> None:
    """Make a group of the copies started since the last one, even if there are none."""
    if _has_ptx(k):
        k.emit_intrinsic("commit_copies()")


def await_copies(k: GpuKernel, pending: int) -> None:
    """Wait for all the block's copies but those in the last `pending` groups."""
    if _has_ptx(k):
        k.emit_intrinsic("await_copies<{0}>()", k.const(pending))
    k.emit_barrier()


def fragment_place(k: GpuKernel) -> tuple[Value, Value]:
    """The row and the first column of this thread's two elements."""
    if k.gpu.metal:
        return k.lane // 2 % 4 + k.lane // 16 * 4, k.lane % 2 * 2 + k.lane // 8 % 2 * 4
    return k.lane // 4, k.lane % 4 * 2


def row_bits(k: GpuKernel) -> tuple[int, int]:
    """The lanes that share a fragment's row differ in these bits."""
    return (1, 8) if k.gpu.metal else (1, 2)


def load_fragments(k: GpuKernel, at: Callable[[Int, Int], Memory], transposed: bool) -> Fragments:
    """The matrix in shared memory whose rows and columns `at` finds, or its transpose."""
    if _has_ptx(k):
        # Each eight lanes name the rows of a fragment: top left, bottom left, top right, bottom right.
        rows = at(k.lane % 16, k.lane // 16 * 8).get_address()
        text = f"load_matrices<half8, {str(transposed).lower()}>({{0}})"
        loaded = scalars(k.emit_intrinsic(text, rows, dtype=dtypes.half, lanes=8))
        a, b, c, d = (k.stack(loaded[i : i + 2]) for i in range(0, 8, 2))
        return [[a, b], [c, d]] if transposed else [[a, c], [b, d]]

    def pair(row: Value, column: Value) -> Value:
        if transposed:
            return k.stack([at(column + i, row).load_raw() for i in range(2)])
        return at(row, column).load_raw(0, 2)

    row, column = fragment_place(k)
    return [[pair(row + down, column + across) for across in (0, 8)] for down in (0, 8)]


def load_right_fragments(k: GpuKernel, at: Callable[[Int, Int], Memory], transposed: bool) -> Fragments:
    """The same, as `multiply_fragments` takes its `b`."""
    return load_fragments(k, at, transposed != k.gpu.metal)


def multiplies_fragments(k: GpuKernel, memory: Memory) -> bool:
    """CUDA's tensor cores would round FP32 operands to TF32."""
    return k.gpu.metal or memory.dtype == dtypes.half


def multiply_fragments(k: GpuKernel, a: Fragments, b: Fragments, c: Fragments) -> Fragments:
    """a·bᵀ + c, summed in FP32."""

    def product(dims: tuple[int, int, int], *operands: Value) -> Value:
        arg = (dims, operands[0].dtype, k.gpu.target.device, WARP, None)
        return k.emit_uop(Ops.WMMA, dtypes.float, operands, arg, operands[2].lanes)

    if k.gpu.metal:
        for step in range(2):
            c = [[product((8, 8, 8), a[i][step], b[step][j], c[i][j]) for j in range(2)] for i in range(2)]
        return c
    left = k.concatenate_lanes([a[0][0], a[1][0], a[0][1], a[1][1]])
    halves = [
        product((8, 16, 16), left, k.concatenate_lanes(b[j]), k.concatenate_lanes([c[0][j], c[1][j]]))
        for j in range(2)
    ]
    return [[k.stack([half[2 * i], half[2 * i + 1]]) for half in halves] for i in range(2)]
