"""Builds kernel tables and case profiles with fixed times."""

import itertools

from msgspec import structs

from bench.analysis.case_profile import CaseProfile
from bench.schema.case import Case
from bench.schema.profile import KernelStats, Launch, Profile, Program
from bench.schema.roofline import Roofline

BANDWIDTHS = [(2**14, 200e9), (2**16, 190e9), (2**20, 100e9), (2**22, 90e9), (2**25, 50e9), (2**28, 10e9)]
CORE = Roofline({"fp32": 100e9, "fp16": 100e9}, BANDWIDTHS, BANDWIDTHS, 20e-6)


def make_kernel(layer="layer", time_s=0.01, flops=0.9e9, **others):
    """By default, at 90% of CORE's peak."""
    plain = KernelStats(
        "key", "r_1", layer, "forward", "matmul", [], 1, time_s, time_s, time_s, flops, 1e4, 1e4
    )
    return structs.replace(plain, **others)


def make_profile(kernels, overhead_s=1e-5):
    kernels = sorted(kernels, key=lambda k: -k.time_s)
    starts = itertools.accumulate((k.time_s for k in kernels), initial=0)
    timeline = [Launch(index, next(starts), k.time_s, 100, []) for index, k in enumerate(kernels)]
    programs = {k.program: Program(k.name, "void r_1() {}", [], [1, 1, 1], []) for k in kernels}
    step_s = sum(k.time_s for k in kernels) + overhead_s
    return Profile(kernels, programs, step_s, overhead_s, 9, "host", timeline, 1000)


def make_case_profile(*kernels, overhead_s=1e-5, rooflines=None):
    return CaseProfile(
        Case(), "A processor", 1, True, make_profile(kernels, overhead_s), rooflines or {1: CORE}
    )
