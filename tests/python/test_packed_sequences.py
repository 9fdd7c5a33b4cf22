"""Packed sequences, and the recurrent layers on them."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gradplan
from against_eager import assert_as_in_eager, counts
from two_orders import assert_matches_eager, real, simulator, target  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "relu": lambda: nn.RNN(3, 4, 2, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_fixed_lengths_compile_ahead_of_time(name, target):
    layer = LAYERS[name]().double()

    def encode(x):
        packed, last = layer(pack_padded_sequence(x, [2, 4, 1, 4], batch_first=True, enforce_sorted=False))
        return packed.data, last, pad_packed_sequence(packed, padding_value=-1, total_length=6)

    assert_matches_eager(encode, [real(4, 5, 3)], target=target)


def test_lengths_with_one_sum_and_maximum_share_a_plan(target):
    def script(wrap):
        layer = LAYERS["lstm"]()
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        @wrap
        def step(x, lengths):
            packed, (_, cell) = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
            outputs, found = pad_packed_sequence(packed, batch_first=True)
            optimizer.zero_grad()
            (outputs.sin().sum() + cell.square().sum()).backward()
            optimizer.step()
            return outputs.detach(), found

        batches = [[4, 2, 2], [1, 3, 4], [3, 4, 1], [2, 4, 2]]
        return [step(torch.randn(5, 3, 3), torch.tensor(each)) for each in batches], layer.state_dict()

    step = assert_as_in_eager(script, lambda step: gradplan.jit(step, target=target))
    assert counts(step) == (1, 4, 0)


@pytest.mark.parametrize(
    ("lengths", "message"), [([1, 2], "sorted in decreasing"), ([2, 0], "greater than 0")]
)
def test_bad_lengths_get_eagers_error(lengths, message):
    with pytest.raises(RuntimeError, match=message):
        gradplan.jit(lambda x, n: pack_padded_sequence(x, n).data)(torch.ones(2, 2, 1), torch.tensor(lengths))
