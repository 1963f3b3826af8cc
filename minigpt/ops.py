"""Selects the implementation of the model's operations."""

from tinygrad import Device

from minigpt.kernels.stock import Ops, UnfusedOps


def for_kernels(kernels: str) -> Ops:
    if kernels != "tuned":
        return {"fused": Ops, "unfused": UnfusedOps}[kernels]()
    if Device.DEFAULT == "CPU":
        from minigpt.kernels.cpu import CpuOps  # each device's kernels are imported on demand

        return CpuOps()
    from minigpt.kernels import gpu

    return gpu.create_gpu_ops()
