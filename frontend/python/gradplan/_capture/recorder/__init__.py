"""Turns PyTorch's operators, views and gradients into a graph.

Calls run on stand-ins that hold no data, with PyTorch's autograd switched off, so that the recorder sees
`linear` or `cross_entropy_loss` whole. Each stand-in has a shadow on the meta device, on which autograd does
run. Shadows tell shapes, aliasing, `requires_grad` and which gradients are None.
"""
