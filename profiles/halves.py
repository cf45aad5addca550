"""Two streams on disjoint halves of one GPU. They share memory, so they are not two GPUs."""

import torch

MULTIPROCESSORS = 56


def half_streams() -> list[torch.cuda.Stream]:
    from cuda.bindings import driver

    def checked(result):
        status, *values = result
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"the CUDA driver answered {status}")
        return values

    torch.zeros(1, device="cuda")  # Starts CUDA.
    (device,) = checked(driver.cuDeviceGet(torch.cuda.current_device()))
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    (whole,) = checked(driver.cuDeviceGetDevResource(device, kind))
    # One split makes both groups. Two splits would each return the same multiprocessors.
    groups, count, _ = checked(driver.cuDevSmResourceSplitByCount(2, whole, 0, MULTIPROCESSORS))
    if count < 2:
        raise RuntimeError(f"this GPU has no two groups of {MULTIPROCESSORS} multiprocessors")
    streams = []
    for group in groups[:2]:
        (description,) = checked(driver.cuDevResourceGenerateDesc([group], 1))
        flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        (context,) = checked(driver.cuGreenCtxCreate(description, device, flags))
        non_blocking = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        (stream,) = checked(driver.cuGreenCtxStreamCreate(context, non_blocking, 0))
        streams.append(torch.cuda.ExternalStream(int(stream)))
    return streams
