"""All that a call needs from torch.cuda. No test without a GPU can run this file, so it stays small."""

import torch

from ._caller import find_caller
from ._errors import Error


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=torch.device("cuda", device))


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def _require_no_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise Error(f"{find_caller()}: a step is a CUDA graph already, and cannot be captured in another")


def release_cached_memory() -> None:
    """The driver and the libraries cannot use the free memory that PyTorch's allocator keeps."""
    _require_no_capture()
    torch.cuda.empty_cache()


class Block:
    """Memory for an arena from PyTorch's allocator, whose blocks are aligned to 512 bytes."""

    def __init__(self, size: int, device: int) -> None:
        try:
            self._tensor = empty((size,), torch.uint8, device)
        except torch.OutOfMemoryError as error:
            raise Error(
                f"{find_caller()}: too little GPU memory: besides its tensors, the step needs "
                f"{size / 2**20:,.1f} MiB. Free some, or compile with a smaller batch or memory_budget"
            ) from error
        self._device, self._stream = device, torch.cuda.current_stream(device)
        self.address, self.size = self._tensor.data_ptr(), size

    def stream(self) -> int:
        """The handle of the current stream, whose next work may use the block."""
        _require_no_capture()
        stream = torch.cuda.current_stream(self._device)
        if stream != self._stream:
            stream.wait_stream(self._stream)
            self._tensor.record_stream(stream)
            self._stream = stream
        return int(stream.cuda_stream)
