"""The stock kernels as Metal would get them, with no Mac and no CPU compiler.

Each kernel is lowered once, by tinygrad's Metal renderer. Its source is held to Metal's limits, and the same
lowered program runs on tinygrad's emulator. Apple's compiler never sees the source, and nothing is timed.
tinygrad fixes its device at import, so this file runs itself as a script to do the work.
"""

import json
import math
import os
import re
import struct
import subprocess
import sys
from dataclasses import replace

import pytest

from bench.schema.case import Case, encode_case
from bench.workloads.single_ops import WORKLOADS
from minigpt.config import PRESETS, Config

from support.timeouts import SUBPROCESS_TIMEOUT_S

pytestmark = pytest.mark.slow

MAX_BUFFERS, MAX_THREADS, MAX_SHARED_BYTES = 31, 1024, 32 * 1024
BYTES = {"float": 4, "int": 4, "uint": 4, "half": 2, "bool": 1}

# Sizes of 8 reach the tensor cores.
SMALL = Case(config=Config(vocab=11, context=8, dim=8, heads=2, layers=1), batch=1, seq=8)
EMULATED = [
    replace(SMALL, workload=workload, kernels=kernels, dtype=dtype)
    for kernels in ("fused", "unfused")
    for dtype in ("fp32", "fp16")
    for workload in WORKLOADS
]
# Threadgroups grow with the shapes, so these are rendered at a real size, and not run.
RENDERED = [
    Case(workload, "mini", replace(PRESETS["mini"], layers=1, bias=True), batch, 128, dtype="fp16")
    for workload, batch in zip(("forward", "decode", "train"), (8, 1, 8), strict=True)
]


@pytest.fixture(scope="module")
def on_metal(user_env):
    # tinygrad limits a kernel's buffers by the device's name, which here is PYTHON.
    env = user_env | {"DEV": "PYTHON::METAL", "MAX_KERNEL_BUFFERS": str(MAX_BUFFERS)}
    env |= {"CC": "/no/compiler", "CACHELEVEL": "0", "PARALLEL": "0"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)  # includes tests/, for `support`
    ran = subprocess.run(
        [sys.executable, __file__], env=env, capture_output=True, text=True, timeout=SUBPROCESS_TIMEOUT_S
    )
    assert ran.returncode == 0, ran.stderr[-2000:]
    return json.loads(ran.stdout)


@pytest.mark.parametrize("case", EMULATED, ids=lambda case: f"{case.workload}-{case.kernels}-{case.dtype}")
def test_the_emulator_gives_right_values(case, on_metal):
    reply = on_metal["replies"][case.id]
    assert reply["status"] == "ok", reply


def test_every_kernel_keeps_within_metals_limits(on_metal):
    kernels, max_shared_bytes = on_metal["kernels"], 0
    for source, threads in kernels:
        (parameters,) = re.findall(r"^kernel void \w+\((.*)\) \{$", source, re.MULTILINE)
        shared = re.findall(r"^ *threadgroup .* (\w+) \w+\[(\d+)\];", source, re.MULTILINE)
        assert 0 < len(re.findall(r"\b(?:device|constant) ", parameters)) <= MAX_BUFFERS, source
        assert "double" not in source
        assert threads <= MAX_THREADS, source
        max_shared_bytes = max(max_shared_bytes, sum(BYTES[kind] * int(count) for kind, count in shared))
    assert 0 < max_shared_bytes <= MAX_SHARED_BYTES
    assert max(threads for _, threads in kernels) > 32
    for kind in ("float", "half"):
        assert any(f"simdgroup_{kind}8x8" in source for source, _ in kernels), f"no {kind} tensor cores"


def emulate_metal():
    """Have the PYTHON device run what Metal's renderer lowers. Returns each kernel's source and threads."""
    from tinygrad import Device, dtypes
    from tinygrad.codegen.opt import tc
    from tinygrad.renderer.cstyle import MetalRenderer
    from tinygrad.runtime import ops_python
    from tinygrad.uop.ops import Ops

    kernels, emulator = [], Device.default.renderer

    class Both(MetalRenderer):
        def __init__(self):
            self.target, self.compiler, self.tensor_cores = emulator.target, emulator.compiler, tc.metal

        def render(self, uops):
            sizes = [line.vmax + 1 for line in uops if line.op is Ops.SPECIAL and line.arg.startswith("l")]
            kernels.append((super().render(uops), math.prod(sizes)))
            return emulator.render(uops)

    ops_python.PythonDevice.renderer = Both()

    def for_half(name, instead):
        usual = getattr(ops_python, name)
        setattr(
            ops_python, name, lambda *given: instead(*given) if given[-1] == dtypes.half else usual(*given)
        )

    # The emulator stores through memoryviews, which know half only from Python 3.12 on: store its bits.
    rounded = ops_python.truncate[dtypes.half]
    for_half("storage_fmt_for_dtype", lambda _: "H")
    for_half("to_storage_scalar", lambda x, _: struct.unpack("H", struct.pack("e", rounded(x)))[0])
    for_half("from_storage_scalar", lambda bits, _: struct.unpack("e", struct.pack("H", bits))[0])
    return kernels


def main():
    from tinygrad.runtime.ops_python import PythonProgram

    from bench.worker import engines, server, verification
    from bench.workloads import inputs

    kernels = emulate_metal()
    replies = {
        case.id: server.handle_request(server.RequestHandler(), {"do": "set_up", "case": encode_case(case)})
        for case in EMULATED
    }
    PythonProgram.__call__ = lambda *_, **__: 0.0
    for case in RENDERED:
        verification.prepare_step(case, engines.import_engine(case)(case, inputs.load_weights(case)))
    print(json.dumps({"replies": replies, "kernels": kernels}))


if __name__ == "__main__":
    main()
