"""A real GPU, through the CUDA driver API."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import driver as cu

from ntransformer.devices.base import Fence
from ntransformer.devices.cuda.compiler import Compiler
from ntransformer.devices.cuda.gpu import Kernel, Launch, Memory, Traits
from ntransformer.devices.cuda.presence import DRIVER_LIBRARY, NoGpuError
from ntransformer.errors import BudgetError, DeviceError
from ntransformer.progress import Progress, silent

OLDEST_ARCH = 80
DEPENDENT_LAUNCH_ARCH = 90
GEFORCE_SHARED_BYTES = 99 << 10

URGENT = -1
"""A stream's priority: lower is sooner, and 0 is usual."""

STACK_BYTES = 128
"""For each thread. The default of 1 KiB sets aside up to 270 MB that our kernels never use."""

CONTEXT_BYTES, CONTEXT_BYTES_PER_SM = 160 << 20, 4 << 20
"""An upper estimate of a context, for when other programs' memory hides the true size."""


def _call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise BudgetError("The GPU ran out of memory. Close other programs or pass a lower --vram.")
    if status:
        raise DeviceError(f"The GPU failed: {function.__name__} gave {status.name}.")
    return results[0] if len(results) == 1 else results


class _Event:
    def __init__(self, queue: "_Queue") -> None:
        self._queue = queue
        self.handle = None
        try:
            self.handle = queue.idle_events.pop()
        except IndexError:
            # A thread that waits for a copy must sleep: the cores have weights to multiply.
            flags = cu.CUevent_flags
            sleeping = flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC
            self.handle = _call(cu.cuEventCreate, sleeping)
        _call(cu.cuEventRecord, self.handle, queue.stream)

    def wait(self) -> None:
        self._queue.enter()
        _call(cu.cuEventSynchronize, self.handle)

    def __del__(self) -> None:
        """It may be collected on a thread that the GPU waits for, so it calls no driver."""
        if self.handle is not None:
            self._queue.idle_events.append(self.handle)


class _Queue:
    def __init__(self, context: Any, priority: int = 0) -> None:
        self._context = context
        self.idle_events: list[Any] = []
        self.enter()
        flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.stream = _call(cu.cuStreamCreateWithPriority, flags, priority)

    def enter(self) -> None:
        """The context belongs to a thread, and we may be called from any."""
        _call(cu.cuCtxSetCurrent, self._context)

    def fence(self) -> Fence:
        self.enter()
        return _Event(self)

    def wait_for(self, fence: Fence) -> None:
        if isinstance(fence, _Event):
            self.enter()
            _call(cu.cuStreamWaitEvent, self.stream, fence.handle, 0)
        else:
            fence.wait()

    def destroy_stream(self) -> None:
        stream, self.stream = self.stream, None
        cu.cuStreamSynchronize(stream)
        cu.cuStreamDestroy(stream)
        while self.idle_events:
            cu.cuEventDestroy(self.idle_events.pop())


class _Link(_Queue):
    def pin(self, address: int, nbytes: int) -> bool:
        self.enter()
        return not cu.cuMemHostRegister(address, nbytes, 0)[0]

    def unpin(self, address: int) -> None:
        cu.cuCtxSetCurrent(self._context)
        cu.cuMemHostUnregister(address)

    def reaches(self, address: int) -> bool:
        self.enter()
        status, there = cu.cuMemHostGetDevicePointer(address, 0)
        return not status and int(there) == address

    def copy(self, dst: int, src: int, nbytes: int) -> None:
        self.enter()
        _call(cu.cuMemcpyHtoDAsync, dst, src, nbytes, self.stream)

    def copy_back(self, dst: int, src: int, nbytes: int) -> None:
        self.enter()
        _call(cu.cuMemcpyDtoHAsync, dst, src, nbytes, self.stream)

    def pause(self, seconds: float) -> None:
        self.enter()
        launch, sleep = _host_functions()
        if status := launch(int(self.stream), sleep, round(seconds * 1e6)):
            raise DeviceError(f"The GPU failed: cuLaunchHostFunc gave {cu.CUresult(status).name}.")


@cache
def _host_functions() -> tuple[Any, ctypes.c_void_p]:
    """`cuda.bindings` would not do: it may hold the GIL for as long as a host function runs."""
    launch = ctypes.CDLL(DRIVER_LIBRARY).cuLaunchHostFunc
    launch.argtypes = (ctypes.c_void_p,) * 3
    return launch, ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p)


class _SideQueue(_Queue):
    def __init__(self, context: Any, launch_on: Callable[[Any, Sequence[Launch]], None]) -> None:
        super().__init__(context, URGENT)
        self._launch_on = launch_on

    def launch(self, launches: Sequence[Launch]) -> None:
        self._launch_on(self.stream, launches)

    def close(self) -> None:
        cu.cuCtxSetCurrent(self._context)
        self.destroy_stream()


class _Graph:
    def __init__(self, queue: _Queue, executable: Any) -> None:
        self._queue, self._executable = queue, executable

    def launch(self) -> None:
        self._queue.enter()
        _call(cu.cuGraphLaunch, self._executable, self._queue.stream)

    def close(self) -> None:
        cu.cuGraphExecDestroy(self._executable)


class Driver(_Queue):
    """`portable` uses only what an RTX 3090 has, to show what Hopper's extras are worth."""

    def __init__(self, ordinal: int, cache: Path | None = None, *, portable: bool = False) -> None:
        self._device = device = _find_device(ordinal)

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_call(cu.cuDeviceGetAttribute, key, device))

        name = _call(cu.cuDeviceGetName, 128, device).split(b"\0")[0].decode().strip()
        arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if arch < OLDEST_ARCH:
            raise DeviceError(f"The {name} is too old: an RTX 30 series card or newer is needed.")
        self.traits = Traits(
            name=name,
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=GEFORCE_SHARED_BYTES
            if portable
            else attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            dependent_launch=not portable and arch >= DEPENDENT_LAUNCH_ARCH,
        )
        self._compiler = Compiler(arch, f"CUDA {cu.CUDA_VERSION // 1000}", cache)
        self._functions: dict[Kernel, Any] = {}
        self._modules: list[Any] = []
        self._allocations: dict[int, Any] = {}
        self._dependent = cu.CUlaunchAttribute()
        self._dependent.id = (
            cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        self._dependent.value.programmaticStreamSerializationAllowed = 1

        status, context = cu.cuDevicePrimaryCtxRetain(device)
        if status:
            raise DeviceError(f"The {name} cannot be used ({status.name}). Is its memory full?")
        super().__init__(context)
        self.link = _Link(context)
        cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, STACK_BYTES)

    @property
    def pci_address(self) -> str:
        return str(_call(cu.cuDeviceGetPCIBusId, 32, self._device).split(b"\0")[0].decode().lower())

    def memory(self) -> Memory:
        self.enter()
        free, total = _call(cu.cuMemGetInfo)
        estimate = CONTEXT_BYTES + CONTEXT_BYTES_PER_SM * self.traits.multiprocessors
        return Memory(free, total, min(total - free, estimate))

    def allocate(self, nbytes: int) -> int:
        self.enter()
        address = int(_call(cu.cuMemAlloc, nbytes))
        self._allocations[address] = cu.cuMemFree
        return address

    def allocate_mapped(self, nbytes: int) -> int:
        self.enter()
        address = int(_call(cu.cuMemHostAlloc, nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        self._allocations[address] = cu.cuMemFreeHost
        return address

    def free(self, address: int) -> None:
        # Clean-up must go through even after a fault, so its status is not checked.
        cu.cuCtxSetCurrent(self._context)
        self._allocations.pop(address)(address)

    def map_host(self, address: int, nbytes: int, *, mmio: bool) -> int:
        self.enter()
        flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP | (cu.CU_MEMHOSTREGISTER_IOMEMORY if mmio else 0)
        if not mmio:
            _call(cu.cuMemHostRegister, address, nbytes, flags)
        elif status := cu.cuMemHostRegister(address, nbytes, flags)[0]:
            raise DeviceError(
                f"CUDA cannot map the drive's doorbells ({status.name}). That takes root and, from "
                "Linux 6.12, a patched NVIDIA driver: see docs/nvme.md, or use --io vfio."
            )
        return int(_call(cu.cuMemHostGetDevicePointer, address, 0))

    def unmap_host(self, address: int) -> None:
        self.link.unpin(address)

    def side_queue(self) -> _SideQueue:
        return _SideQueue(self._context, self._launch_on)

    def zero(self, address: int, nbytes: int) -> None:
        self.enter()
        _call(cu.cuMemsetD8Async, address, 0, nbytes, self.stream)

    def download(self, dst: int, src: int, nbytes: int) -> None:
        self.enter()
        _call(cu.cuMemcpyDtoHAsync, dst, src, nbytes, self.stream)
        self.synchronize()

    def prepare(self, kernels: Iterable[Kernel], progress: Progress = silent) -> None:
        self._compiler.prepare(kernels, progress)

    def launch(self, launches: Sequence[Launch]) -> None:
        self._launch_on(self.stream, launches)

    def _launch_on(self, stream: Any, launches: Sequence[Launch]) -> None:
        self.enter()
        for index, launch in enumerate(launches):
            config = cu.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
            config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
            config.sharedMemBytes = launch.shared_bytes
            config.hStream = stream
            # The first must not start early: its weights and its step may still be on their way.
            if index and self.traits.dependent_launch:
                config.attrs, config.numAttrs = [self._dependent], 1
            pointer = ctypes.c_char_p(launch.arguments)
            _call(cu.cuLaunchKernelEx, config, self._function(launch), ctypes.addressof(pointer), 0)

    def record(self, launches: Sequence[Launch]) -> _Graph:
        self.enter()
        for launch in launches:
            self._function(launch)
        # Relaxed, because the streaming threads go on calling the driver meanwhile.
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _call(cu.cuStreamBeginCapture, self.stream, mode)
        try:
            self.launch(launches)
        finally:
            graph = _call(cu.cuStreamEndCapture, self.stream)
        try:
            return _Graph(self, _call(cu.cuGraphInstantiate, graph, 0))
        finally:
            cu.cuGraphDestroy(graph)

    def synchronize(self) -> None:
        self.enter()
        _call(cu.cuStreamSynchronize, self.stream)

    def close(self) -> None:
        if self.stream is None:
            return
        cu.cuCtxSetCurrent(self._context)
        self.link.destroy_stream()
        self.destroy_stream()
        for address in list(self._allocations):
            self.free(address)
        for module in self._modules:
            cu.cuModuleUnload(module)
        cu.cuDevicePrimaryCtxRelease(self._device)

    def _function(self, launch: Launch) -> Any:
        kernel = launch.kernel
        if kernel not in self._functions:
            self._modules.append(_call(cu.cuModuleLoadData, self._compiler.cubin(kernel)))
            function = _call(cu.cuModuleGetFunction, self._modules[-1], kernel.name.encode())
            if launch.shared_bytes:
                # One division of shared memory and L1 for all, or two kernels could not overlap.
                for name, value in (
                    ("MAX_DYNAMIC_SHARED_SIZE_BYTES", self.traits.shared_bytes),
                    ("PREFERRED_SHARED_MEMORY_CARVEOUT", 100),
                ):
                    key = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                    _call(cu.cuFuncSetAttribute, function, key, value)
            self._functions[kernel] = function
        return self._functions[kernel]


def _find_device(ordinal: int) -> Any:
    try:
        (status,) = cu.cuInit(0)
    except Exception as error:
        raise NoGpuError("No NVIDIA driver was found. Use --device cpu.") from error
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        raise NoGpuError(
            "No NVIDIA GPU is visible. Check CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if status:
        raise DeviceError(f"The NVIDIA driver did not start ({status.name}). Does nvidia-smi work?")
    if _call(cu.cuDriverGetVersion) // 1000 < cu.CUDA_VERSION // 1000:
        raise DeviceError(
            f"The NVIDIA driver is too old for CUDA {cu.CUDA_VERSION // 1000} (13 needs 580). "
            "Update it, or run: pip install 'cuda-bindings==12.*' nvidia-cuda-nvrtc-cu12 "
            "&& pip uninstall nvidia-cuda-nvrtc"
        )
    count = _call(cu.cuDeviceGetCount)
    if ordinal >= count:
        raise DeviceError(f"There is no cuda:{ordinal}; the last GPU is cuda:{count - 1}.")
    return _call(cu.cuDeviceGet, ordinal)
