"""The free memory of the CUDA device that workers use."""

import subprocess
import sys

# cuMemGetInfo needs a context, which would occupy GPU memory until this process exits.
_QUERY_SCRIPT = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
if not (
    driver.cuInit(0)
    or driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), 0)
    or driver.cuCtxSetCurrent(context)
    or driver.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total))
):
    print(free.value)
"""
_QUERY_TIMEOUT_S = 120


def query_free_bytes() -> int:
    """Return the free bytes of the first visible CUDA device, or 0 if no context can be created on it."""
    command = [sys.executable, "-P", "-c", _QUERY_SCRIPT]
    try:
        return int(subprocess.run(command, capture_output=True, timeout=_QUERY_TIMEOUT_S).stdout)
    except (subprocess.TimeoutExpired, ValueError):
        return 0
