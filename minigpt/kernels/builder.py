"""Emits a kernel's UOps in execution order.

tinygrad's lowering would split every vector into scalars and take seconds for a tiled kernel. These UOps
are already lowered, so they are passed directly to its renderer.

    for row in k.emit_loop(rows):  # a loop in the kernel; Python runs its body once
        out.store(row * 8, x.load(row * 8, 8) * 2)
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tinygrad import UOp, dtypes

from minigpt.tinygrad_adapter.codegen import AddrSpace, AxisType, DType, Ops

Int = Any  # a Python int, or a Value that holds one


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, or a vector of `lanes` of them. Numbers and scalars broadcast."""

    k: "KernelBuilder"
    uop: UOp
    lanes: int = 1

    @property
    def dtype(self) -> DType:
        return self.uop.dtype

    def __add__(self, other: Any) -> "Value":
        return self if _is_constant(other, 0) else self.k.alu(Ops.ADD, self, other)

    def __sub__(self, other: Any) -> "Value":
        return self if _is_constant(other, 0) else self.k.alu(Ops.SUB, self, other)

    def __rsub__(self, other: Any) -> "Value":
        return self.k.alu(Ops.SUB, other, self)

    def __mul__(self, other: Any) -> "Value":
        return self if _is_constant(other, 1) else self.k.alu(Ops.MUL, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> "Value":
        return self.k.alu(Ops.FDIV, self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.k.alu(Ops.FDIV, other, self)

    def __floordiv__(self, other: Any) -> "Value":
        """C's division, which is Python's where nothing is negative. So is the remainder."""
        return self if _is_constant(other, 1) else self.k.alu(Ops.CDIV, self, other)

    def __mod__(self, other: Any) -> "Value":
        return self.k.alu(Ops.CMOD, self, other)

    def __lshift__(self, other: Any) -> "Value":
        return self.k.alu(Ops.SHL, self, other)

    def __rshift__(self, other: Any) -> "Value":
        return self.k.alu(Ops.SHR, self, other)

    def __and__(self, other: Any) -> "Value":
        return self.k.alu(Ops.AND, self, other)

    def __xor__(self, other: Any) -> "Value":
        return self if _is_constant(other, 0) else self.k.alu(Ops.XOR, self, other)

    __rxor__ = __xor__

    def __lt__(self, other: Any) -> "Value":
        return self.k.alu(Ops.CMPLT, self, other, dtype=dtypes.bool)

    def __gt__(self, other: Any) -> "Value":
        return self.k.alu(Ops.CMPLT, other, self, dtype=dtypes.bool)

    def __bool__(self) -> bool:
        raise TypeError(
            "a kernel's value is unknown during code generation; use `where` or `KernelBuilder.when`"
        )

    def __getitem__(self, lane: int) -> "Value":
        return self if self.lanes == 1 else self.k.emit_uop(Ops.INDEX, self.dtype, [self, self.k.const(lane)])

    def equals(self, other: Any) -> "Value":
        return self.k.alu(Ops.CMPEQ, self, other, dtype=dtypes.bool)

    def where(self, if_true: Any, if_false: Any) -> "Value":
        choices = self.k.coerce_operands([if_true, if_false], self.lanes)
        return self.k.emit_uop(Ops.WHERE, choices[0].dtype, [self, *choices], lanes=choices[0].lanes)

    def cast(self, dtype: DType) -> "Value":
        return self if dtype == self.dtype else self.k.emit_uop(Ops.CAST, dtype, [self], dtype, self.lanes)

    def bitcast(self, dtype: DType) -> "Value":
        return self.k.emit_uop(Ops.BITCAST, dtype, [self], dtype, self.lanes)

    def broadcast_lanes(self, lanes: int) -> "Value":
        return self if self.lanes == lanes else self.k.stack([self] * lanes)


def _is_constant(operand: Any, number: int) -> bool:
    return type(operand) is int and operand == number


def minimum(a: Any, b: Any) -> Any:
    """A NaN in `a` propagates, as in `maximum`."""
    return (a > b).where(b, a) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)


def maximum(a: Any, b: Any) -> Any:
    return (a < b).where(b, a) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)


@dataclass(frozen=True, eq=False)
class Memory:
    """A flat array: one of the kernel's buffers, or its own scratch. FP16 and BF16 load as FP32."""

    k: "KernelBuilder"
    uop: UOp
    shape: tuple[int, ...]
    offset: Int = 0
    is_bfloat16: bool = False  # declared as its bits, since clang converts with a library call

    @property
    def dtype(self) -> DType:
        return self.uop.dtype

    def __add__(self, offset: Int) -> "Memory":
        return replace(self, offset=self.offset + offset)

    def declare_access_count(self, read: int = 0, written: int = 0) -> None:
        """Record for the profiler how many of this buffer's elements the kernel accesses."""
        self.k.accessed_element_counts[self.uop] = read + written

    def get_address(self, index: Int = 0, lanes: int = 1) -> Value:
        offset = self.offset + index
        sources: list[Value | UOp] = [self.uop, offset if isinstance(offset, Value) else self.k.const(offset)]
        if lanes == 1:
            return self.k.emit_uop(Ops.INDEX, self.dtype, sources, space=self.uop.addrspace)
        return self.k.emit_uop(
            Ops.SHRINK, self.dtype, [*sources, self.k.const(lanes)], None, lanes, self.uop.addrspace
        )

    def load_raw(self, index: Int = 0, lanes: int = 1) -> Value:
        self.k.read.add(self.uop)
        value = self.k.emit_uop(Ops.LOAD, self.dtype, [self.get_address(index, lanes)], lanes=lanes)
        if self.uop.addrspace is AddrSpace.REG:
            # The renderer moves a register's only read to where it is used, which may be past a store.
            self.k.emit_uop(Ops.NOOP, dtypes.void, [value])
        return value

    def load(self, index: Int = 0, lanes: int = 1) -> Value:
        value = self.load_raw(index, lanes)
        if self.is_bfloat16:
            return (value.cast(dtypes.uint) << 16).bitcast(dtypes.float)
        return value.cast(dtypes.float) if self.dtype == dtypes.half else value

    def store(self, index: Int, value: Any, lanes: int = 1) -> None:
        self.k.written.add(self.uop)
        if self.is_bfloat16:
            bits = self.k.coerce_operands([value])[0].bitcast(dtypes.uint)
            value = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16  # to nearest, with ties to even
        value = value.cast(self.dtype) if isinstance(value, Value) else self.k.const(value, self.dtype)
        lanes = max(lanes, value.lanes)
        self.k.emit_uop(
            Ops.STORE,
            dtypes.void,
            [self.get_address(index, lanes), value.broadcast_lanes(lanes)],
            lanes=lanes,
        )


@dataclass(frozen=True, eq=False)
class Variable:
    """A value that changes as a loop runs. The compiler keeps it in a register."""

    memory: Memory

    def get(self) -> Value:
        return self.memory.load(0, self.memory.shape[0])

    def set(self, value: Any) -> None:
        self.memory.store(0, value, self.memory.shape[0])

    def add(self, value: Any) -> None:
        self.set(self.get() + value)


@dataclass
class KernelBuilder:
    parameters: list[UOp] = field(default_factory=list)
    declarations: dict[UOp, None] = field(default_factory=dict)
    uops: list[UOp] = field(default_factory=list)
    read: set[UOp] = field(default_factory=set)
    written: set[UOp] = field(default_factory=set)
    # Elements read plus elements written, for buffers that are only partly accessed.
    accessed_element_counts: dict[UOp, int] = field(default_factory=dict)
    _ids: Iterator[int] = field(default_factory=itertools.count)

    def emit_uop(
        self,
        op: Ops,
        dtype: DType,
        sources: Sequence[Value | UOp] = (),
        arg: Any = None,
        lanes: int = 1,
        space: AddrSpace | None = AddrSpace.ALU,
    ) -> Value:
        source_uops = tuple(source.uop if isinstance(source, Value) else source for source in sources)
        uop = UOp(op, dtype, source_uops, arg, tag=(id(self), next(self._ids)))  # equal UOps would merge
        # tinygrad would derive these by proving each index in bounds, which is most of a kernel's set-up.
        uop.__dict__["_RECURSIVE_PROPERTY__shape"] = (lanes,) if lanes > 1 else ()
        uop.__dict__["_RECURSIVE_PROPERTY_addrspace"] = space
        self.uops.append(uop)
        return Value(self, uop, lanes)

    def declare_uop(self, uop: UOp) -> UOp:
        self.declarations.update(uop.toposort())
        return uop

    def const(self, number: float, dtype: DType | None = None) -> Value:
        dtype = dtype or (dtypes.float if isinstance(number, float) else dtypes.int)
        return Value(
            self, self.declare_uop(UOp.cconst(float(number) if dtypes.is_float(dtype) else number, dtype))
        )

    def coerce_operands(self, operands: Sequence[Any], lanes: int = 1) -> list[Value]:
        """Convert `operands` to values with a common dtype and lane count."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype, lanes = values[0].dtype if values else None, max([lanes, *(value.lanes for value in values)])
        return [
            (x if isinstance(x, Value) else self.const(x, dtype)).broadcast_lanes(lanes) for x in operands
        ]

    def alu(self, op: Ops, *operands: Any, dtype: DType | None = None) -> Value:
        values = self.coerce_operands(operands)
        return self.emit_uop(op, dtype or values[0].dtype, values, lanes=values[0].lanes)

    def stack(self, scalars: Sequence[Value]) -> Value:
        return (
            scalars[0]
            if len(scalars) == 1
            else self.emit_uop(Ops.STACK, scalars[0].dtype, scalars, None, len(scalars))
        )

    def emit_intrinsic(
        self, text: str, *operands: Value, dtype: DType = dtypes.void, lanes: int = 1
    ) -> Value:
        """An expression, or with no dtype a statement, in the device's language. {0} is the first operand."""
        return self.emit_uop(Ops.CUSTOM, dtype, operands, text + ";" * (dtype == dtypes.void), lanes)

    def declare_buffer(self, shape: tuple[int, ...], dtype: DType) -> Memory:
        """Declare the kernel's next argument."""
        is_bfloat16 = dtype == dtypes.bfloat16
        flat = UOp.placeholder(
            shape or (1,), dtypes.ushort if is_bfloat16 else dtype, len(self.parameters)
        ).base
        self.parameters.append(self.declare_uop(flat))
        return Memory(self, flat, shape, is_bfloat16=is_bfloat16)

    def allocate_scratch(
        self, size: int, dtype: DType = dtypes.float, space: AddrSpace = AddrSpace.REG
    ) -> Memory:
        """Allocate thread-private memory, or a GPU block's shared memory with AddrSpace.LOCAL."""
        return Memory(
            self, self.declare_uop(UOp.placeholder((size,), dtype, next(self._ids), space)), (size,)
        )

    def create_variable(self, first: Any, lanes: int = 1) -> Variable:
        (value,) = self.coerce_operands([first], lanes)
        variable = Variable(self.allocate_scratch(value.lanes, value.dtype))
        variable.set(value)
        return variable

    def emit_loop(self, count: Int) -> Iterator[Int]:
        if type(count) is int and count <= 1:
            yield from range(count)
            return
        index = self.emit_uop(
            Ops.RANGE, dtypes.int, self.coerce_operands([count]), (next(self._ids), AxisType.LOOP)
        )
        yield index
        self.emit_uop(Ops.END, dtypes.void, [self.uops[-1], index])

    @contextlib.contextmanager
    def repeat(self) -> Iterator[list[Value]]:
        """A loop that runs again while the condition that its body appends to the list holds."""
        start = self.emit_uop(Ops.RANGE, dtypes.void, [], (next(self._ids), AxisType.LOOP))
        conditions: list[Value] = []
        yield conditions
        self.emit_uop(Ops.END, dtypes.void, [self.uops[-1], start, *conditions])

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        start = self.emit_uop(Ops.IF, dtypes.void, [condition])
        yield
        self.emit_uop(Ops.ENDIF, dtypes.void, [start])
