"""Stands in for `pynvml`: two GPUs, of which the second tells no power."""

from types import SimpleNamespace

UUIDS = ["GPU-aaaa", b"GPU-bbbb"]


def nvmlInit():
    pass


nvmlShutdown = nvmlInit


def nvmlDeviceGetCount():
    return 2


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(handle):
    return UUIDS[handle]


def nvmlDeviceGetName(handle):
    return "Fake"


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=80 + handle, memory=10)


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(used=2**30, total=2**32)


def nvmlDeviceGetPowerUsage(handle):
    return [250_000][handle]
