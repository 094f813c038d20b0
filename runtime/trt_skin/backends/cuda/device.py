"""Memory, streams and graphs on one GPU: the only module that calls the CUDA driver.

Work runs in the GPU's primary context, which TensorRT, PyTorch, CuPy and nvImageCodec use too.
Every method but `Device.close` and `Device.registered` expects it to be current: see
`Device.current`.
"""

import ctypes
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike, NDArray

from trt_skin.backends.cuda.presence import require_gpu
from trt_skin.errors import BackendError

log = logging.getLogger(__name__)

_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": "free GPU memory (nvidia-smi lists its users), or use another GPU",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "install NVIDIA driver 580 or later",
    "CUDA_ERROR_INSUFFICIENT_DRIVER": "install NVIDIA driver 580 or later",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "reboot, to finish the driver's upgrade",
}


class CudaError(BackendError):
    """A driver call failed."""

    def __init__(self, function: str, status: str) -> None:
        advice = _ADVICE.get(status, "check the GPU with nvidia-smi, then start the program again")
        super().__init__(f"the GPU failed in {function} with {status}: {advice}")
        self.status = status


def call(function: str, *arguments: Any) -> Any:
    """Call the driver, and return its one result if it has one."""
    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(function, status.name)
    return results[0] if results else None


@contextmanager
def _pushed(context: Any) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _primary_context(ordinal: int) -> Any:
    """Never released, since the CUDA runtime inside other libraries keeps state in it."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


class DeviceArray(NamedTuple):
    """A contiguous array in GPU memory. It owns nothing."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> "DeviceArray":
        offset = start * (self.nbytes // self.shape[0])
        return DeviceArray(self.address + offset, (stop - start, *self.shape[1:]), self.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 2, "shape": self.shape, "typestr": self.dtype.str, "data": data}


class Stream:
    """A queue of GPU work. Nothing that is queued has happened until `wait` returns."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._stream = device.own(call("cuStreamCreate", int(flags)), "cuStreamDestroy")
        self.handle = int(self._stream)
        events = driver.CUevent_flags
        flags = events.CU_EVENT_BLOCKING_SYNC | events.CU_EVENT_DISABLE_TIMING
        self._done = device.own(call("cuEventCreate", int(flags)), "cuEventDestroy")

    def copy(self, target: DeviceArray | NDArray[Any], source: DeviceArray | NDArray[Any]) -> None:
        """Queue a copy. A NumPy array must be contiguous and pinned."""
        to, start = (
            array.address if isinstance(array, DeviceArray) else array.ctypes.data
            for array in (target, source)
        )
        call("cuMemcpyAsync", to, start, source.nbytes, self._stream)

    def zero(self, target: DeviceArray) -> None:
        call("cuMemsetD8Async", target.address, 0, target.nbytes, self._stream)

    def launch(
        self, kernel: Any, grid: tuple[int, int], block: tuple[int, int], arguments: Sequence[Any]
    ) -> None:
        """Queue a kernel from `Device.kernel`. Each argument is a ctypes value."""
        parameters = tuple(each.value for each in arguments), tuple(map(type, arguments))
        call("cuLaunchKernel", kernel, *grid, 1, *block, 1, 0, self._stream, parameters, 0)

    def capture(self, enqueue: Callable[["Stream"], None]) -> Callable[["Stream"], None]:
        """Record what `enqueue` queues as a CUDA graph; the function returned queues it again."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self._stream, mode)
        try:
            enqueue(self)
        except BaseException:
            with suppress(CudaError):
                call("cuGraphDestroy", call("cuStreamEndCapture", self._stream))
            raise
        graph = self._device.own(call("cuStreamEndCapture", self._stream), "cuGraphDestroy")
        ready = self._device.own(call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")
        return lambda stream: call("cuGraphLaunch", ready, stream._stream)

    def wait(self, spin: bool = False) -> None:
        """Wait for the queue to drain. Spinning wakes sooner, and costs a CPU core meanwhile."""
        if spin:
            call("cuStreamSynchronize", self._stream)
        else:
            call("cuEventRecord", self._done, self._stream)
            call("cuEventSynchronize", self._done)


class Gpu(NamedTuple):
    ordinal: int
    name: str
    architecture: str  # such as "sm86"
    memory: int  # bytes
    cuda_version: str  # the latest that the driver runs

    @classmethod
    def at(cls, ordinal: int) -> "Gpu":
        require_gpu(ordinal)
        call("cuInit", 0)
        handle = call("cuDeviceGet", ordinal)
        attributes = driver.CUdevice_attribute
        major, minor = (
            call("cuDeviceGetAttribute", attribute, handle)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        name = call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
        version = call("cuDriverGetVersion")
        memory = call("cuDeviceTotalMem", handle)
        cuda_version = f"{version // 1000}.{version % 1000 // 10}"
        return cls(ordinal, name, f"sm{major}{minor}", memory, cuda_version)


class Device:
    """Owns what it allocates on one GPU, until `close`."""

    def __init__(self, ordinal: int) -> None:
        self.gpu = Gpu.at(ordinal)
        self._context = _primary_context(ordinal)
        self._owned = ExitStack()

    def current(self) -> AbstractContextManager[None]:
        """A context manager that makes this GPU the thread's, then restores the one before."""
        return _pushed(self._context)

    def own(self, handle: Any, destructor: str) -> Any:
        # The status is dropped: after a fault, each would repeat the error already raised.
        self.on_close(lambda: getattr(driver, destructor)(handle))
        return handle

    def on_close(self, release: Callable[[], object]) -> None:
        """Call `release` in `close`, after whatever is made from now on has been released."""
        self._owned.callback(release)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> DeviceArray:
        array = DeviceArray(0, shape, np.dtype(dtype))
        return array._replace(address=int(self.own(call("cuMemAlloc", array.nbytes), "cuMemFree")))

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """Page-locked host memory, which copies reach without holding up the CPU."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        address = self.own(call("cuMemHostAlloc", size, 0), "cuMemFreeHost")
        memory = (ctypes.c_uint8 * size).from_address(int(address))
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    @contextmanager
    def registered(self, memory: NDArray[np.uint8]) -> Iterator[bool]:
        """Pin the caller's memory for every GPU while inside. Gives whether the driver would."""
        address = memory.ctypes.data
        try:
            with self.current():
                call(
                    "cuMemHostRegister", address, memory.nbytes, driver.CU_MEMHOSTREGISTER_PORTABLE
                )
            accepted = True
        except CudaError as error:
            log.debug("batches are staged, since %s", error)
            accepted = False
        try:
            yield accepted
        finally:
            if accepted:
                with suppress(CudaError), self.current():
                    call("cuMemHostUnregister", address)

    def kernel(self, ptx: bytes, name: str) -> Any:
        module = self.own(call("cuModuleLoadData", ptx + b"\0"), "cuModuleUnload")
        return call("cuModuleGetFunction", module, name.encode())

    def can_read(self, owner: "ForeignContext") -> bool:
        return int(owner.context) == int(self._context)

    def close(self) -> None:
        with ExitStack() as stack:
            with suppress(CudaError):
                stack.enter_context(self.current())
            self._owned.close()


class _HasStream(Protocol):
    stream: Stream


class StreamPool[L: _HasStream]:
    """Lends each of a few lanes, a stream with its buffers, to one thread at a time."""

    def __init__(self, device: Device, lanes: Sequence[L]) -> None:
        self._device = device
        self._count = len(lanes)
        self._closed = False
        self._free: SimpleQueue[L] = SimpleQueue()
        for lane in lanes:
            self._free.put(lane)

    @contextmanager
    def take(self) -> Iterator[L]:
        """Wait for a free lane, and make its GPU current. Leave its stream idle, or raise."""
        lane = self._free.get()
        try:
            if self._closed:
                raise BackendError("the model has been closed: load it again")
            with self._device.current():
                try:
                    yield lane
                except BaseException:
                    with suppress(CudaError):  # queued work must not outlive the loan
                        lane.stream.wait()
                    raise
        finally:
            self._free.put(lane)

    def close(self) -> None:
        """Wait for every lane to come back, and lend none again."""
        self._closed = True
        for lane in [self._free.get() for _ in range(self._count)]:
            self._free.put(lane)


class ForeignContext:
    """The context of another library's memory: ours, another GPU's, or one that PyCUDA made."""

    def __init__(self, address: int) -> None:
        attribute = driver.CUpointer_attribute
        context = call("cuPointerGetAttribute", attribute.CU_POINTER_ATTRIBUTE_CONTEXT, address)
        if not int(context):  # memory from a pool belongs to a GPU, and to no one context
            ordinal = attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            context = _primary_context(call("cuPointerGetAttribute", ordinal, address))
        self.context = context

    def wait(self, stream: int | None) -> None:
        """Wait for one of the owner's streams, or else for all of them."""
        with _pushed(self.context):
            if stream is None:
                call("cuCtxSynchronize")
            else:
                call("cuStreamSynchronize", driver.CUstream(stream))

    def download(self, address: int, size: int) -> NDArray[np.uint8]:
        content = np.empty(size, np.uint8)
        with _pushed(self.context):
            call("cuMemcpyDtoH", content.ctypes.data, address, size)
        return content
