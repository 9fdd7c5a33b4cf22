"""Ten training steps in plain PyTorch. The first five rebuild failures that users of eager PyTorch report.

Each comes in three sizes: `tiny` has odd shapes for tests, `bench` suits timing on two cores, and `full` is
what users run. Compare a plan's `peak_bytes` with the free memory before you run one at `full`.
"""

from importlib import import_module

from .common import Workload

NAMES = (
    "pyramid_seg",
    "monotonic_integral",
    "stylegan2_pl",
    "point_sampling",
    "unet_masked",
    "resnet18",
    "gpt",
    "wgan_gp",
    "pinn",
    "mlp",
)
SUITES = {
    "everyday": (
        *("convnext", "swin", "efficientnet", "densenet", "bert", "llama", "t5"),
        *("lstm", "message_passing", "recommender", "forces", "volume"),
    ),
    "awkward": ("rollout", "ranking", "word_vectors", "llama_bf16", "volume_bf16"),
    "untuned": ("resnet50", "mobilenet_v2", "vit"),
}
"""Further steps, by their modules. They have one size, and no twins in JAX."""
SIZES = ("tiny", "bench", "full")


def load(name: str, size: str) -> Workload:
    """Build the named workload at one of `SIZES`."""
    module, argument = next(((each, name) for each in SUITES if name in SUITES[each]), (name, size))
    return import_module(f"{__name__}.{module}").make(argument)
