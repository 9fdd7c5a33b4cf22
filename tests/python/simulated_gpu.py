"""Tensors that PyTorch takes to be on cuda:0, and whose bytes are on the simulated GPU.

PyTorch cannot compute with them, so a test that uses them shows that a call never asks it to.
"""

import ctypes
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from gradplan import _gpu
from gradplan._capture.base import internals
from programs import STAND_INS

DEVICE = torch.device("cuda", 0)


def on_gpu_at(address, like):
    torch._C._ensureCUDADeviceGuardSet()
    storage = torch._C._construct_storage_from_data_pointer(address, DEVICE, like.nbytes)
    layout = {"size": like.shape, "stride": like.stride(), "storage_offset": 0, "dtype": like.dtype}
    tensor = torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout | {"device": DEVICE}, storage)
    return tensor.requires_grad_(like.requires_grad)


def move_module(module, move):
    for each in module.modules():
        for name, parameter in each.named_parameters(recurse=False):
            setattr(each, name, nn.Parameter(move(parameter), parameter.requires_grad))
        for name, buffer in each.named_buffers(recurse=False):
            setattr(each, name, move(buffer))
        if isinstance(each, nn.RNNBase):
            each._flat_weight_refs = [weakref.ref(weight) for weight in each._flat_weights]
    return module


@dataclass
class Stream:
    """What a call uses of torch.cuda.Stream."""

    driver: ctypes.CDLL = field(compare=False)
    cuda_stream: int = 0

    def wait_stream(self, other):
        event = c_void_p()
        assert self.driver.cuEventCreate(byref(event), 0) == 0
        assert self.driver.cuEventRecord(event, c_void_p(other.cuda_stream)) == 0
        assert self.driver.cuStreamWaitEvent(c_void_p(self.cuda_stream), event, 0) == 0


@dataclass
class Generator:
    """What a call uses of the GPU's torch.Generator, and what torch.cuda seeds it through."""

    seed: int = 0
    offset: int = 0

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.offset = offset


class Gpu:
    def __init__(self):
        self.driver = ctypes.CDLL(str(STAND_INS / "libsimulated_cuda.so"))
        context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxPushCurrent_v2", context)
        self.stream = Stream(self.driver)

    def close(self):
        self._call("cuCtxPopCurrent_v2", None)
        self._call("cuDevicePrimaryCtxRelease_v2", 0)

    def _call(self, name, *arguments):
        assert getattr(self.driver, name)(*arguments) == 0, name

    def switch_stream(self):
        """To a new one, which is not ordered with the others."""
        handle = c_void_p()
        self._call("cuStreamCreate", byref(handle), 1)
        self.stream = Stream(self.driver, handle.value)

    def empty(self, shape, dtype, device=0):
        return self._empty_like(torch.empty(shape, dtype=dtype, device="meta"))

    def _empty_like(self, like):
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(like.nbytes))
        return on_gpu_at(address.value, like)

    def put(self, tensor):
        """Queues the copy on the current stream."""
        copy = self._empty_like(tensor)
        places = c_uint64(copy.data_ptr()), c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes)
        self._call("cuMemcpyHtoDAsync_v2", *places, c_void_p(self.stream.cuda_stream))
        return copy

    def copy(self, to, source):
        places = c_uint64(to.data_ptr()), c_uint64(source.data_ptr()), c_size_t(to.nbytes)
        self._call("cuMemcpyDtoDAsync_v2", *places, c_void_p(self.stream.cuda_stream))
        return to

    def get(self, tensor):
        if tensor.is_cpu:
            return tensor
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        places = c_void_p(copy.data_ptr()), c_uint64(tensor.data_ptr()), c_size_t(tensor.nbytes)
        self._call("cuMemcpyDtoHAsync_v2", *places, c_void_p(self.stream.cuda_stream))
        self._call("cuStreamSynchronize", c_void_p(self.stream.cuda_stream))
        return copy


def norms_without_waiting(tensors, dtype):
    """To read those on the GPU would order its streams, and hide a missing wait. They count as unchanged."""
    return [torch.zeros((), dtype=dtype) for _ in tensors]


@pytest.fixture
def simulator(monkeypatch, tmp_path):
    """Steps for cuda run on the simulated GPU, which must find no fault."""
    faults = tmp_path / "faults"
    monkeypatch.setenv("GRADPLAN_CUDA_DRIVER", str(STAND_INS / "libsimulated_cuda.so"))
    monkeypatch.setenv("GRADPLAN_CUBLASLT", str(STAND_INS / "libsimulated_cublaslt.so"))
    monkeypatch.setenv("GRADPLAN_CUDNN", str(STAND_INS / "libsimulated_cudnn.so"))
    monkeypatch.setenv("GRADPLAN_SIMULATOR_FAULT_LOG", str(faults))
    yield
    assert not faults.exists(), faults.read_text()


@pytest.fixture
def gpu(simulator, monkeypatch):
    """It also serves in the place of PyTorch's allocator, streams and norms."""
    gpu = Gpu()
    monkeypatch.setattr(_gpu, "empty", gpu.empty)
    monkeypatch.setattr(internals, "norms_of", norms_without_waiting)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "default_generators", (Generator(),))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: gpu.stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    yield gpu
    gpu.close()
