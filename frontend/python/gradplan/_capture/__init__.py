"""Records a PyTorch function as a trace of forward operators, which the compiler reads.

    call = Call(args, kwargs)                       # at every call; cheap
    captured = capture(fn, call, modules={"": module}, optimizers=[optimizer])
    trace = {"state": [s.to_json() for s in captured.state], "entries": [captured.entry("train")]}
    ...
    if captured.mismatch(call) is None:             # every guard, the arguments' shapes included
        binding = captured.bind(call)
        outputs = run(binding.inputs, binding.state)
        result = captured.finish(binding, outputs)  # only after a run that succeeded

The function runs on stand-ins that hold no data (tensors.py), with PyTorch's autograd switched off, so that
the recorder sees `linear` or `cross_entropy_loss` whole. Each tensor also has a shadow on the meta device,
on which autograd does run. Shadows tell shapes, aliasing, `requires_grad` and which gradients are None.
"""

from .call import Call
from .captured import Binding, Captured, Slot, StateSlot
from .entry_point import capture
from .internals import add_to_each
from .replication import Replicas

__all__ = ["Binding", "Call", "Captured", "Replicas", "Slot", "StateSlot", "add_to_each", "capture"]
