from types import SimpleNamespace

import numpy as np

from trt_skin.backends.base import Outputs
from trt_skin.backends.cuda.device import Stream


def assert_rows(found, expected, rows, tolerance=2e-2):
    """Each output is within `tolerance` of its own scale, and nearest to the right frame's."""
    for name, ours, theirs in zip(Outputs._fields, found, expected, strict=True):
        limit = tolerance * max(np.abs(theirs).max(), 1)
        np.testing.assert_allclose(ours, theirs[list(rows)], rtol=0, atol=limit, err_msg=name)
    gaps = np.abs(found.mask_logits[:, None] - expected.mask_logits).sum((2, 3))
    assert gaps.argmin(axis=1).tolist() == list(rows)


def upload(device, base, view=None, wait=True, **interface):
    """`view`, a NumPy view of the contiguous `base`, as another library would offer it."""
    view = base if view is None else view
    with device.current():
        stream, staged = Stream(device), device.pinned(base.shape, base.dtype)
        array = device.allocate(base.shape, base.dtype)
        staged[:] = base
        stream.copy(array, staged)
        if wait:
            stream.wait()
    described = {
        "version": 3,
        "shape": view.shape,
        "strides": None if view.flags.c_contiguous else view.strides,
        "typestr": view.dtype.str,
        "data": (array.address + view.ctypes.data - base.ctypes.data, False),
        "stream": stream.handle,
    }
    return SimpleNamespace(__cuda_array_interface__=described | interface)
