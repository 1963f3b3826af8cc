"""A script that prints the version of the NVRTC library that tinygrad loads."""

import ctypes

from tinygrad.runtime.autogen import nvrtc

if __name__ == "__main__":
    nvrtc.nvrtcVersion(major := ctypes.c_int(), minor := ctypes.c_int())
    print(f"{major.value}.{minor.value}")
