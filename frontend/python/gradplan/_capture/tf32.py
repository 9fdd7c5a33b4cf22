"""PyTorch's flags that let CUDA round float32 products to TF32."""

from typing import Any, NamedTuple

import torch


class Tf32(NamedTuple):
    """Where it is allowed."""

    products: bool = True
    convolutions: bool = True

    @staticmethod
    def now() -> "Tf32":
        """These two reflect the older flags too, such as `cudnn.allow_tf32`."""
        cudnn: Any = torch.backends.cudnn
        products = torch.backends.cuda.matmul.fp32_precision == "tf32"
        # Without cuDNN, a convolution is a product.
        return Tf32(products, cudnn.conv.fp32_precision == "tf32" if cudnn.enabled else products)

    def strictest(self, other: "Tf32") -> "Tf32":
        return Tf32(self.products and other.products, self.convolutions and other.convolutions)
