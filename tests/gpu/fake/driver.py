"""`cuda.bindings.driver` without a GPU, and stricter than with one.

Queued work runs only when its own stream is waited for, and fresh memory holds NaN. So a missing
wait, or a buffer reused too soon, gives wrong numbers. What CUDA leaves undefined raises `Misuse`.
"""

import ctypes
import inspect
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from cuda.bindings import driver as real

from tests.gpu.fake import kernel
from trt_skin.backends.cuda.presence import gpu_count

DEFAULT_STREAM = 1
HAS_DRIVER = gpu_count() > 0
_converted = set()


class Misuse(AssertionError):
    pass


class Status(Exception):
    """A failure that the real driver would report, named as in `CUresult` less `CUDA_ERROR_`."""


def require(condition, complaint):
    if not condition:
        raise Misuse(complaint)


@dataclass
class Block:
    content: np.ndarray
    context: int
    pinned: bool
    pooled: bool = False


@dataclass
class Queue:
    context: int
    work: list = field(default_factory=list)
    capture: list | None = None


class FakeDriver:
    def __init__(self, gpus=(("Fake RTX", 8, 6), ("Fake RTX", 8, 6))):
        self.gpus = list(gpus)
        self.calls = Counter()
        self.blocks, self.handles = {}, {}
        self.capacity = None  # in bytes, for all GPUs together
        self.fault = None  # once set, every call that needs a context reports it
        self.can_register = True  # whether the caller's own memory can be pinned
        self.most_busy_streams = 0
        self._contexts = {100 + ordinal: ordinal for ordinal in range(8)}
        self._default_queues = {}
        self._numbers = count(1000)
        self._thread = threading.local()
        self._lock = threading.RLock()

    def __getattr__(self, name):
        """Types and enums are the real module's; functions are checked against it."""
        target = getattr(real, name)
        if not name.startswith("cu"):
            return target
        body = object.__getattribute__(self, f"_{name}")

        def function(*arguments):
            _check_arguments(target, arguments)
            with self._lock:
                self.calls[name] += 1
                try:
                    result = body(*arguments)
                except Status as status:
                    return (getattr(real.CUresult, f"CUDA_ERROR_{status}"), None)
            return (real.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return function

    # For the fakes of other libraries, and for tests.

    def context(self):
        require(self._stack, "no context is current in this thread")
        if self.fault:
            raise Status(self.fault)
        return self._stack[-1]

    def ordinal(self):
        return self._contexts[self.context()]

    def new_context(self, ordinal):
        self._contexts[context := next(self._numbers)] = ordinal
        return context

    def allocate(self, size, context, pinned=False, pooled=False):
        used = sum(len(block.content) for block in self.blocks.values() if not block.pinned)
        if not pinned and self.capacity is not None and used + size > self.capacity:
            raise Status("OUT_OF_MEMORY")
        content = np.full(size, 0xFF, np.uint8)
        self.blocks[content.ctypes.data] = Block(content, context, pinned, pooled)
        return content.ctypes.data

    def block_at(self, address, size=1):
        for start, block in list(self.blocks.items()):
            if start <= address < start + len(block.content):
                require(address + size <= start + len(block.content), "past the end of a buffer")
                return block
        raise Misuse("an address that CUDA did not allocate, or has freed")

    def memory(self, address, size):
        content = self.block_at(address, size).content
        return content[address - content.ctypes.data :][:size]

    def new_stream(self, context):
        return self._add(Queue(context))

    def queue(self, stream, context=None):
        context = context or self.context()
        if int(stream) in (0, DEFAULT_STREAM):
            return self._default_queues.setdefault(context, Queue(context))
        queue = self._get(stream, Queue)
        require(queue.context == context, "a stream of another context")
        return queue

    def enqueue(self, stream, work, context=None):
        with self._lock:
            queue = self.queue(stream, context)
            (queue.work if queue.capture is None else queue.capture).append(work)
            busy = sum(bool(each.work) for each in self._queues())
            self.most_busy_streams = max(self.most_busy_streams, busy)

    def in_use(self):
        return len(self.blocks) + len(self.handles)

    @property
    def _stack(self):
        return vars(self._thread).setdefault("stack", [])

    def _queues(self):
        made = [each for each in self.handles.values() if isinstance(each, Queue)]
        return [*made, *self._default_queues.values()]

    def _add(self, thing):
        self.handles[number := next(self._numbers)] = thing
        return number

    def _get(self, handle, kind):
        require(isinstance(self.handles.get(int(handle)), kind), f"not a live {kind.__name__}")
        return self.handles[int(handle)]

    def _remove(self, handle, kind):
        require(self._stack, "no context is current in this thread")
        self._get(handle, kind)
        return self.handles.pop(int(handle))

    def _drain(self, queue, until=None):
        require(queue.capture is None, "a wait during a capture")
        while queue.work and (until is None or until in queue.work):
            queue.work.pop(0)()

    def _not_capturing(self):
        require(not vars(self._thread).get("capturing"), "an allocation during a capture")

    def _free(self, address, pinned):
        require(self._stack, "no context is current in this thread")
        self._not_capturing()
        require(self.blocks.pop(int(address)).pinned == pinned, "freed by the wrong function")

    # The driver's functions.

    def _cuInit(self, flags):
        require(flags == 0, "cuInit takes 0")

    def _cuDriverGetVersion(self):
        return 13000

    def _cuDeviceGet(self, ordinal):
        require(self.calls["cuInit"], "the driver is not initialised")
        if ordinal >= len(self.gpus):
            raise Status("INVALID_DEVICE")
        return real.CUdevice(ordinal)

    def _cuDeviceGetName(self, length, device):
        return (self.gpus[int(device)][0].encode() + b"\0").ljust(length)

    def _cuDeviceGetAttribute(self, attribute, device):
        part = attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
        return self.gpus[int(device)][{"MAJOR": 1, "MINOR": 2}[part]]

    def _cuDeviceTotalMem(self, device):
        return 8 << 30

    def _cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(100 + int(device))

    def _cuCtxPushCurrent(self, context):
        require(int(context) in self._contexts, "not a context")
        self._stack.append(int(context))

    def _cuCtxPopCurrent(self):
        return real.CUcontext(self._stack.pop())

    def _cuCtxSynchronize(self):
        for queue in self._queues():
            if queue.context == self.context():
                self._drain(queue)

    def _cuMemAlloc(self, size):
        self._not_capturing()
        if not size:
            raise Status("INVALID_VALUE")
        return real.CUdeviceptr(self.allocate(size, self.context()))

    def _cuMemHostAlloc(self, size, flags):
        self._not_capturing()
        return self.allocate(size, self.context(), pinned=True)

    def _cuMemHostRegister(self, address, size, flags):
        require(flags & real.CU_MEMHOSTREGISTER_PORTABLE, "other GPUs would find it unpinned")
        if not self.can_register:
            raise Status("OPERATING_SYSTEM")
        for start, block in self.blocks.items():
            if start < address + size and address < start + len(block.content):
                raise Status("HOST_MEMORY_ALREADY_REGISTERED")
        content = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        self.blocks[address] = Block(content, self.context(), pinned=True)

    def _cuMemHostUnregister(self, address):
        self._free(address, pinned=True)

    def _cuMemFree(self, address):
        self._free(address, pinned=False)

    def _cuMemFreeHost(self, address):
        self._free(address, pinned=True)

    def _cuPointerGetAttribute(self, attribute, address):
        try:
            block = self.block_at(address)
        except Misuse:
            raise Status("INVALID_VALUE") from None
        return {
            "CU_POINTER_ATTRIBUTE_CONTEXT": real.CUcontext(0 if block.pooled else block.context),
            "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": self._contexts[block.context],
        }[attribute.name]

    def _cuMemcpyAsync(self, target, source, size, stream):
        self.block_at(target, size), self.block_at(source, size)
        self.enqueue(
            stream, lambda: np.copyto(self.memory(target, size), self.memory(source, size))
        )

    def _cuMemcpyDtoH(self, target, source, size):
        self._drain(self.queue(DEFAULT_STREAM))
        ctypes.memmove(target, self.memory(source, size).ctypes.data, size)

    def _cuMemsetD8Async(self, target, value, size, stream):
        self.enqueue(stream, lambda: self.memory(target, size).fill(value))

    def _cuStreamCreate(self, flags):
        require(flags == 1, "a blocking stream waits for the default one")
        return real.CUstream(self.new_stream(self.context()))

    def _cuStreamDestroy(self, stream):
        self._remove(stream, Queue)

    def _cuStreamSynchronize(self, stream):
        self._drain(self.queue(stream))

    def _cuEventCreate(self, flags):
        return real.CUevent(self._add({"context": self.context()}))

    def _cuEventRecord(self, event, stream):
        state = self._get(event, dict)
        require(state["context"] == self.context(), "an event of another context")
        state.update(queue=self.queue(stream), mark=lambda: None)
        self.enqueue(stream, state["mark"])

    def _cuEventSynchronize(self, event):
        self.context()
        state = self._get(event, dict)
        if "mark" in state:
            self._drain(state["queue"], state["mark"])

    def _cuEventDestroy(self, event):
        self._remove(event, dict)

    def _cuStreamBeginCapture(self, stream, mode):
        require(int(stream) > DEFAULT_STREAM, "the default stream cannot be captured")
        require(self.queue(stream).capture is None, "the stream is being captured already")
        self.queue(stream).capture, self._thread.capturing = [], True

    def _cuStreamEndCapture(self, stream):
        queue = self.queue(stream)
        work, queue.capture, self._thread.capturing = queue.capture, None, False
        return real.CUgraph(self._add(list(work)))

    def _cuGraphInstantiate(self, graph, flags):
        return real.CUgraphExec(self._add(tuple(self._get(graph, list))))

    def _cuGraphLaunch(self, graph, stream):
        for work in self._get(graph, tuple):
            self.enqueue(stream, work)

    def _cuGraphDestroy(self, graph):
        self._remove(graph, list)

    def _cuGraphExecDestroy(self, graph):
        self._remove(graph, tuple)

    def _cuModuleLoadData(self, image):
        self.context()
        require(image.endswith(b"\0"), "PTX must end in a zero byte")
        kernel.compiled()
        return real.CUmodule(self._add(image.decode()))

    def _cuModuleGetFunction(self, module, name):
        if kernel.parameter_sizes(self._get(module, str), name.decode()) is None:
            raise Status("NOT_FOUND")
        return real.CUfunction(int(module))

    def _cuModuleUnload(self, module):
        self._remove(module, str)

    def _cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        require((gz, bz, shared, extra) == (1, 1, 0, 0) and bx * by <= 1024, "a wrong launch")
        arguments = [kind(value) for value, kind in zip(*parameters, strict=True)]
        sizes = kernel.parameter_sizes(self._get(function, str), "shrink")
        require(list(map(ctypes.sizeof, arguments)) == sizes, "arguments unlike the PTX's")
        context = self.context()

        def work():
            for each in arguments:
                if isinstance(each, ctypes.c_void_p):
                    require(
                        self.block_at(each.value).context == context, "another context's memory"
                    )
            kernel.run((gx, gy), (bx, by), arguments)

        self.enqueue(stream, work)


def _check_arguments(function, arguments):
    """With no driver, the real binding converts its arguments and only then fails to load."""
    key = (function.__name__, *map(type, arguments))
    if key not in _converted:
        if HAS_DRIVER:
            with suppress(ValueError):  # older bindings carry no signatures
                inspect.signature(function).bind(*arguments)
        else:
            with suppress(RuntimeError):
                function(*arguments)
        _converted.add(key)
