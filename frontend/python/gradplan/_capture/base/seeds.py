"""Each random draw takes a seed from its generator when Python calls it."""

import hashlib
import threading
from array import array
from functools import cache
from typing import Any

import torch

from . import internals
from .internals import Overload
from .operators import Arguments

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
COMPLEX_DRAWS = ("rand", "rand_like", "randn", "randn_like")  # those that a plan has
_OFFSET_STEP = 4  # a CUDA generator's offset is a multiple of this
_CPU = torch.device("cpu")


@cache
def random_family(overload: Overload) -> str | None:
    """The name that a random operator shares with its in-place and `out=` forms."""
    if torch.Tag.nondeterministic_seeded not in overload.tags:
        return None
    return str(overload.overloadpacket.__name__).removesuffix("_").removesuffix("_functional")


def _drops(p: Any, *operands: Any) -> bool:
    """A `p` that is only known at run time may."""
    is_certain = isinstance(p, (int, float)) and p in (0, 1)
    return not is_certain and not any(0 in getattr(each, "shape", ()) for each in operands)


def seed_count(overload: Overload, arguments: Arguments) -> int:
    """How many seeds the operator's node takes, and so how many PlanDraws asks for when it runs in eager."""
    family = random_family(overload)
    if family is None:
        return 0
    if family in _DROPOUTS or family == "native_dropout":
        is_training = arguments["train"] is None or bool(arguments["train"])
        return int(is_training and _drops(arguments["p"], arguments["input"]))
    if family in RECURRENT:
        drops = arguments["train"] and _drops(arguments["dropout"], arguments.get("input"))
        return int(arguments["num_layers"]) - 1 if drops else 0
    if "dropout_p" in arguments:
        return int(_drops(arguments["dropout_p"], arguments.get("query"), arguments.get("key")))
    return int(bool(arguments.get("training", True)))


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    index: int | None = device.index
    return torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]


class _Scratch(threading.local):
    """Drawing into a tensor that exists takes half the time of making one."""

    def __init__(self) -> None:
        self.number = array("q", [0])
        with torch.inference_mode(False):
            self.draw = torch.frombuffer(self.number, dtype=torch.int64).random_


_scratch = _Scratch()


def draw_seed(generator: torch.Generator | None, device: torch.device) -> int:
    """Advances the generator, or else the device's own. No mode sees it, and no GPU is waited for."""
    if device == _CPU or device.type != "cuda":
        with internals.no_torch_function(), internals.no_operator_modes():
            _scratch.draw(generator=generator)
        return _scratch.number[0]
    generator = generator or default_generator(device)
    offset = generator.get_offset()
    generator.set_offset(offset + _OFFSET_STEP)
    digest = hashlib.sha256(f"{generator.initial_seed()} {offset}".encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
