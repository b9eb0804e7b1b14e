"""Asks NVIDIA's driver how much of a GPU's memory is free. JAX knows only of its own share."""

import ctypes
from contextlib import ExitStack


def free_memory(index: int) -> int | None:
    """In bytes, for the GPU with this number among the visible ones. None where NVIDIA's driver cannot say."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with ExitStack() as stack:  # each call returns 0 if it succeeds
        if driver.cuInit(0) or driver.cuDeviceGet(ctypes.pointer(device), index):
            return None
        if driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), device):
            return None
        stack.callback(driver.cuDevicePrimaryCtxRelease_v2, device)
        if driver.cuCtxPushCurrent_v2(context):
            return None
        stack.callback(driver.cuCtxPopCurrent_v2, ctypes.pointer(context))
        if driver.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total)):
            return None
    return free.value
