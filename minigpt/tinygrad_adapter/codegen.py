"""The internal names of tinygrad that hand-written kernels need: one list to check for a new version."""

from tinygrad.codegen import to_program
from tinygrad.codegen.opt.tc import TensorCore
from tinygrad.device import CompileError
from tinygrad.dtype import AddrSpace, DType
from tinygrad.engine.jit import GraphRunner
from tinygrad.engine.realize import get_runtime
from tinygrad.helpers import NUM_CPU_THREADS, TRAINING, Target, ceildiv, round_up
from tinygrad.renderer import Estimates, Renderer
from tinygrad.renderer.cstyle import ClangRenderer, CStyleLanguage, CUDARenderer, MetalRenderer
from tinygrad.uop.ops import AxisType, GroupOp, KernelInfo, Ops, PatternMatcher, ProgramInfo, UPat

__all__ = [
    "NUM_CPU_THREADS",
    "TRAINING",
    "AddrSpace",
    "AxisType",
    "CStyleLanguage",
    "CUDARenderer",
    "ClangRenderer",
    "CompileError",
    "DType",
    "Estimates",
    "GraphRunner",
    "GroupOp",
    "KernelInfo",
    "MetalRenderer",
    "Ops",
    "PatternMatcher",
    "ProgramInfo",
    "Renderer",
    "Target",
    "TensorCore",
    "UPat",
    "ceildiv",
    "get_runtime",
    "round_up",
    "to_program",
]
