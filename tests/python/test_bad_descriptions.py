"""A bad description gets exit status 1 and one message with its file, line, node and cause."""

# ruff: noqa: E501 (the tables have one case on a line)

import json
import re

import pytest

from programs import ROOT, gradplan

GOOD = """{
  "format": 1,
  "sizes": {"batch": 4, "side": 6},
  "inputs": {"image": "u8[batch,side,side]", "label": "u8[batch]"},
  "parameters": {"gain": {"type": "f32", "init": 1}},
  "graph": [
    {"name": "scaled", "op": "mul", "args": ["image", "gain"]},
    {"op": "reshape", "shape": ["batch", 1, "side", "side"]},
    {"name": "c1", "op": "conv2d",
     "out_channels": 2,
     "kernel_size": 3},
    {"op": "relu"},
    {"name": "flat", "op": "flatten", "start_dim": 1},
    {"name": "logits", "op": "linear", "out_features": 10},
    {"name": "loss", "op": "cross_entropy", "args": ["logits", "label"]},
    {"name": "extra", "op": "neg"}
  ],
  "entries": {
    "train": {"minimize": "loss",
              "optimizer": {"type": "adam", "lr": 0.1}},
    "eval": {"training": false, "outputs": ["logits"]}
  }
}
"""
OPTIMIZER = "entries.train.optimizer"

# The text to replace and its replacement, then the line, node and part of the cause that are expected.
# fmt: off
EDITS = [
    ('"relu"},', '"relu"}', 13, None, "JSON syntax error: unexpected '{'"),
    ('"kernel_size": 3', '"kernel_size": 3,', 11, None, "JSON syntax error: unexpected '}'"),
    ('"relu"', '"relu', 12, None, "JSON syntax error: invalid string"),
    ("0.1", "1e999", 20, None, "number overflow"),
    ("  }\n}", "  }", 22, None, "unexpected end of input"),
    ("  }\n}", "  }\n}\0x", 23, None, "a NUL byte"),
    ("0.1", "[" * 100_000, 20, None, "nested more than 64 deep"),
    ('"format": 1', '"format": 2, "novelty": 1', 2, None, "this is format 2"),
    ('"format": 1,', "", 1, None, "'format' is missing"),
    ('"format": 1', '"format": "1"', 2, None, "'format' must be a whole number"),
    ('"graph"', '"grpah"', 6, None, "unknown key 'grpah'; did you mean 'graph'?"),
    ('"out_channels": 2,', '"out_channels": 2,\n"out_channels": 3,', 11, "c1", "duplicate key 'out_channels'"),
    ('"side": 6', '"side": 6, "side": 7', 3, None, "duplicate key 'side'"),

    ('"batch": 4', '"batch": 0', 3, None, "'batch' must be positive, but is 0"),
    ('"batch": 4', '"batch": -4', 3, None, "'batch' must be positive, but is -4"),
    ('"batch": 4', '"batch": 2.5', 3, None, "'batch' must be a whole number, but is 2.5"),
    ('"batch": 4', '"batch": true', 3, None, "'batch' must be a whole number, but is true"),
    ('"batch": 4', '"batch": 9223372036854775807', 3, None, "'batch' is too large"),
    ('"batch": 4', '"batch": 18446744073709551620', 3, None, "'batch' is too large"),
    ('"side": 6', '"side": 4294967296', 4, "image", "too large"),
    ('"side": 6', '"side": "batch/3"', 3, None, "'batch/3' is not a whole number"),
    ('"side": 6', '"side": "batch/0"', 3, None, "'batch/0' is not a whole number"),
    ('"side": 6', '"side": "batch**2"', 3, None, "'batch**2' is not a size"),
    ('"side": 6', '"side": "4294967296*4294967296"', 3, None, "too large"),
    ('"side": 6', '"2side": 6', 3, None, "cannot name a size"),
    ("u8[batch]", "u8[bacth]", 4, "label", "unknown size 'bacth'; did you mean 'batch'?"),
    ("u8[batch]", "u8[0]", 4, "label", "must be positive, but one is 0"),
    ("u8[batch]", "u8[-3]", 4, "label", "must be positive, but one is -3"),
    ("u8[batch]", "u8[1.5]", 4, "label", "'1.5' is not a whole number"),
    ("u8[batch]", "u8[99999999999999999999]", 4, "label", "too large"),
    ("u8[batch]", "u8[batch", 4, "label", "must be a type such as"),
    ("u8[batch]", "i8[batch]", 4, "label", "unknown dtype 'i8'; did you mean 'u8'?"),
    ("u8[batch]", "long[batch]", 4, "label", "the choices are f32, f64, i64, i32, u8, bool"),
    ("u8[batch]", "bf16[batch]", 4, "label", "with --precision bf16"),
    ('"label": ', '"a=b": ', 4, "a=b", "cannot be empty or hold '='"),
    ('"type": "f32"', '"type": "i32"', 5, "gain", "a parameter needs a float type"),
    ('"init": 1', '"init": {"type": "nromal"}', 5, "gain", "did you mean 'normal'?"),
    ('"init": 1', '"init": {"type": "normal", "std": -1}', 5, "gain", "'std' must be at least 0"),
    ('{"gain"', '{"c1.bias": "f32", "gain"', 9, "c1", "this layer owns 'c1.bias'"),
    ('{"gain"', '{"lr": "f32", "gain"', 20, OPTIMIZER, "the name 'lr' is needed for hyperparameter state"),
    ('"label": ', '"lr": "f32", "label": ', 20, OPTIMIZER, "but so is an input"),

    ('"relu"', '"rleu"', 12, "graph[3] (rleu)", "unknown operator 'rleu'; did you mean 'relu'?"),
    ('"conv2d"', '"Conv2D"', 9, "c1", "did you mean 'conv2d'?"),
    ('"op": "relu"', '"po": "relu"', 12, "graph[3]", "unknown key 'po'; did you mean 'op'?"),
    ('{"op": "relu"}', "{}", 12, "graph[3]", "'op' is missing"),
    ('{"op": "relu"}', '"relu"', 12, "graph[3]", "must be an object, but is the string 'relu'"),
    ('"kernel_size"', '"kernal_size"', 11, "c1", "unknown key 'kernal_size'; did you mean 'kernel_size'?"),
    ('"out_channels": 2,', "", 9, "c1", "'out_channels' is missing"),
    ('"out_channels": 2', '"out_channels": [2]', 10, "c1", "must be a whole number, but is a list"),
    ('"out_channels": 2', '"out_channels": 0', 10, "c1", "'out_channels' must be positive"),
    ('"out_channels": 2', '"out_channels": 281474976710656', 9, "c1", "too large"),
    ('"kernel_size": 3', '"kernel_size": [3, 3, 3]', 11, "c1", "has 3 entries, but there are 2 spatial axes"),
    ('"kernel_size": 3', '"kernel_size": 7', 9, "c1", "the kernel spans 7, but the padded input has a size of only 6"),
    ('"kernel_size": 3', '"kernel_size": 3, "padding": -1', 11, "c1", "'padding' must be at least 0"),
    ('"kernel_size": 3', '"kernel_size": 3, "padding": "smae"', 11, "c1", "did you mean 'same'?"),
    ('"kernel_size": 3', '"kernel_size": 3, "padding": "same", "stride": 2', 9, "c1", "needs a stride of 1"),
    ('"kernel_size": 3', '"kernel_size": 3, "dilation": 281474976710656', 9, "c1", "too large"),
    ('"kernel_size": 3', '"kernel_size": 3, "groups": 2', 11, "c1", "cannot both be split into 2 groups"),
    ('"kernel_size": 3', '"kernel_size": 3, "in_channels": 3', 11, "c1", "'in_channels' is 3, but the input [4,1,6,6] has 1"),
    ('"kernel_size": 3', '"kernel_size": 3, "bias": 0', 11, "c1", "'bias' must be true or false"),
    ('"image", "gain"', '"image", 2', 9, "c1", "needs a float input, but has u8[4,1,6,6]"),
    ('"image", "gain"', '"imgae", "gain"', 7, "scaled", "unknown value 'imgae'; did you mean 'image'?"),
    ('"image", "gain"', '"image", "loss"', 7, "scaled", "'loss' is used before it is defined, on line 15"),
    ('"image", "gain"', '"image", "scaled"', 7, "scaled", "'scaled' is used before it is defined"),
    ('"image", "gain"', '"image"', 7, "scaled", "mul takes 2 arguments, but has 1"),
    ('"image", "gain"', "1, 2", 7, "scaled", "mul needs a tensor"),
    ('"image", "gain"', '"image", "label"', 7, "scaled", "the shapes [4,6,6] and [4] do not broadcast"),
    ('"mul", "args": ["image", "gain"]', '"exp"', 7, "scaled", "the first node needs 'args'"),
    ('"batch", 1,', '"batch", 2,', 8, "graph[1] (reshape)", "144 elements, which do not fit the shape [4,2,6,6]"),
    ('"batch", 1,', "-1, -1,", 8, "graph[1] (reshape)", "at most one -1"),
    ('"start_dim": 1', '"start_dim": 4', 13, "flat", "dim 4 is out of range: it must be from -4 to 3"),
    ('"name": "flat"', '"name": "c1"', 13, "c1", "the name 'c1' is already used on line 9"),
    ('"name": "flat"', '"name": "side"', 13, "side", "already that of a size"),
    ("u8[batch]", "u8[5]", 15, "loss", "needs integer labels of shape [4], but they are u8[5]"),

    ('"minimize": "loss"', '"minimize": "logits"', 19, "entries.train", "needs a float scalar, but 'logits' is f32[4,10]"),
    ('"minimize": "loss"', '"minimize": "los"', 19, "entries.train", "did you mean 'loss'?"),
    ('"minimize": "loss"', '"outputs": ["loss"]', 20, "entries.train", "'optimizer' needs 'minimize'"),
    ('"minimize": "loss"', '"minimize": "loss", "parameters": ["c2"]', 19, "entries.train", "did you mean 'c1'?"),
    ('"minimize": "loss"', '"minimize": "gain", "parameters": ["c1"]', 20, OPTIMIZER, "depends on none of the parameters"),
    ('"minimize": "loss"', '"minimize": "loss", "updates": {"gain": "loss"}', 19, "entries.train", "'gain' is not one of 'buffers'"),
    ('"optimizer": {"type": "adam", "lr": 0.1}', '"training": true', 19, OPTIMIZER, "'optimizer' is missing"),
    ('"adam"', '"adma"', 20, OPTIMIZER, "unknown optimizer 'adma'; did you mean 'adam'?"),
    ('"lr": 0.1', '"momentum": 0.1', 20, OPTIMIZER, "unknown key 'momentum'; the choices are"),
    ('"lr": 0.1', '"lr": -0.1', 20, OPTIMIZER, "'lr' must be finite and not negative"),
    ('"lr": 0.1', '"betas": [0.9, 1]', 20, OPTIMIZER, "less than 1"),
    ('"adam"', '"sgd", "nesterov": true', 20, OPTIMIZER, "'nesterov' needs momentum"),
    ('["logits"]}', '["logits", "logits"]}', 21, "entries.eval", "listed twice"),
    ('["logits"]}', "[]}", 21, "entries.eval", "the entry does nothing"),
    ('["logits"]}', '"logits"}', 21, "entries.eval", "'outputs' must be a list"),
]

# Each replaces the node `extra`, which no entry uses.
UNUSED_NODES = [
    ('"call", "layer": "logits", "args": ["scaled"]', "linear: the input [4,6,6] has 6 features but the weight [10,32] takes 32"),
    ('"call", "layer": "logit"', "there is no earlier layer 'logit'; did you mean 'logits'?"),
    ('"call", "layer": "c1", "args": ["c1"]', "has 2 channels but the weight [2,1,3,3] takes 1"),
    ('"linear", "out_features": 2', "needs an axis of features"),
    ('"linear", "args": ["flat", "logits.weight"], "bias": false', "does not apply when 'args' gives the weight"),
    ('"conv2d", "args": ["flat"], "out_channels": 1, "kernel_size": 1', "the input needs 4 axes"),
    ('"conv_transpose2d", "args": ["c1"], "out_channels": 1, "kernel_size": 1, "padding": 2', "leaves nothing"),
    ('"matmul", "args": ["flat", "logits"]', "has 32 columns but the right [4,10] has 4 rows"),
    ('"max_pool2d", "args": ["c1"], "kernel_size": 5', "the kernel spans 5"),
    ('"avg_pool2d", "args": ["c1"], "kernel_size": 2, "padding": 2', "more than half"),
    ('"batch_norm"', "needs batch and channel axes"),
    ('"batch_norm", "args": ["c1.bias"], "eps": "small"', "'eps' must be a number"),
    ('"layer_norm", "args": ["flat"], "normalized_shape": 4', "must end in the normalized_shape [4]"),
    ('"group_norm", "args": ["c1"], "num_groups": 3', "2 channels cannot be split into 3 groups"),
    ('"interpolate", "args": ["c1"]', "needs either 'size' or 'scale_factor'"),
    ('"interpolate", "args": ["c1"], "scale_factor": 0.1', "turns the size 4 into 0"),
    ('"interpolate", "args": ["c1"], "size": 1e12', "too long"),
    ('"interpolate", "args": ["c1"], "size": 2, "mode": "linear"', "this mode is for 1 spatial axes"),
    ('"cat", "args": ["flat", "logits"]', "[4,32] and [4,10] may differ only in dim 0"),
    ('"cat", "args": []', "takes at least one argument"),
    ('"stack", "args": ["flat", 1]', "argument 2 of stack must be a tensor"),
    ('"permute", "args": ["flat"], "dims": [1, -1]', "must name each axis"),
    ('"expand", "args": ["flat"], "size": [5, 32]', "cannot expand"),
    ('"slice", "args": ["flat"], "start": 4', "takes nothing"),
    ('"pad", "args": ["flat"], "pad": [32, 0], "mode": "reflect"', "by at most 31"),
    ('"sum", "args": ["flat"], "dim": [1, -1]', "dim 1 is listed twice"),
    ('"mean", "args": ["label"]', "needs a float input"),
    ('"where", "args": ["label", 1, 2]', "the condition must be bool"),
    ('"to", "dtype": "bf16"', "with --precision bf16"),
    ('"dropout", "p": 1.5', "'p' must be from 0 to 1"),
    ('"mse_loss", "args": ["logits", "logits.bias"]', "must have the same shape"),
    ('"constant", "value": [[1, 2], [3]]', "must be equally long"),
    ('"constant", "value": 256, "dtype": "u8"', "256 is not a value of type u8"),
    ('"embedding", "args": ["label"], "num_embeddings": 9, "embedding_dim": 2, "padding_idx": 0', "needs the weight in 'args'"),
    ('"embedding", "args": ["label", "logits.weight"], "padding_idx": 10', "there are 10 rows"),
    ('"einsum", "args": ["flat", "logits"], "equation": "bi,bo,c->io"', "does not fit 2 operand(s)"),
    ('"einsum", "args": ["flat"], "equation": "bi->j"', "each letter of the result"),
    ('"grad", "args": ["logits", "flat"]', "needs a scalar to differentiate"),
    ('"grad", "args": ["loss", "image"]', "u8[4,6,6], which is not a float"),
    ('"grad", "args": ["gain", "flat"]', "does not depend on"),
]
# fmt: on
EDITS += [('"neg"', node, 16, "extra", cause) for node, cause in UNUSED_NODES]

BLOCKS = """{
  "format": 1,
  "inputs": {"rows": "f32[5,4,3]", "start": "f32[4,3]"},
  "blocks": {
    "snap": {"inputs": ["x"], "graph": [{"op": "round"}],
             "backward": {"inputs": ["dy"], "graph": [{"name": "dx", "op": "mul", "args": ["dy", "x"]}],
                          "outputs": ["dx"]}},
    "cell": {"inputs": ["h", "row"], "sizes": {"width": null},
             "graph": [{"name": "mix", "op": "linear", "args": ["h"], "out_features": "width"},
                       {"op": "snap"},
                       {"name": "next", "op": "add", "args": ["mix", "row"]}]},
    "idle": {"inputs": ["z"], "graph": [{"op": "tanh"}]}
  },
  "graph": [
    {"name": "once", "op": "cell", "args": ["start", "start"], "width": 3},
    {"name": "rnn", "op": "scan", "block": "cell", "args": ["once", "rows"],
     "carry": "h", "over": ["row"], "width": 3},
    {"name": "loss", "op": "sum"}
  ],
  "entries": {"train": {"minimize": "loss", "optimizer": {"type": "sgd",
              "schedule": {"type": "cosine", "T_max": 9}}}}
}
"""
# fmt: off
BLOCK_EDITS = [
    ('"op": "cell"', '"op": "cells"', 15, "once", "unknown operator 'cells'; did you mean 'cell'?"),
    ('"block": "cell"', '"block": "sell"', 16, "rnn", "unknown block 'sell'; did you mean 'cell'?"),
    ('"block": "cell", "args": ["once", "rows"],\n     "carry": "h", "over": ["row"], "width": 3', '"steps": 2', 16, "rnn", "'block' is missing"),
    ('{"op": "snap"}', '{"op": "cell"}', 10, "blocks.cell.graph[1] (cell)", "unknown operator 'cell'"),
    ('"tanh"', '"tahn"', 12, "blocks.idle.graph[0] (tahn)", "did you mean 'tanh'?"),
    ('"idle"', '"relu"', 12, "blocks.relu", "already that of an operator"),
    ('"backward"', '"backwards"', 6, "blocks.snap", "did you mean 'backward'?"),
    ('{"width": null}', '{"steps": 1}', 8, "blocks.cell", "cannot name a block's size"),
    ('"start"], "width": 3', '"start"]', 15, "once", "'width' is missing"),
    ('"start"], "width": 3', '"start"], "widht": 3', 15, "once", "did you mean 'width'?"),
    ('["start", "start"]', '["start"]', 15, "once", "cell takes 2 arguments, but has 1"),
    ('["mix", "row"]', '["mix", "rows"]', 11, "once.next", "'rows' is outside the block; pass it as an argument"),
    ('["mix", "row"]', '["mixx", "row"]', 11, "once.next", "did you mean 'mix'?"),
    ('"start"], "width": 3', '"start"], "width": 2', 11, "once.next", "do not broadcast"),
    ('{"name": "loss"', '{"name": "once.mix", "op": "linear", "out_features": 3}, {"name": "loss"', 9, "once.mix", "also used outside it"),
    ('["dy"], "graph"', '["dy", "dz"], "graph"', 6, "once.graph[1] (snap)", "for the gradient of each of the block's 1 output(s)"),
    ('"outputs": ["dx"]', '"outputs": []', 7, "once.graph[1] (snap)", "needs a gradient or null for each"),
    ('"op": "mul", "args": ["dy", "x"]', '"op": "sum"', 7, "once.graph[1] (snap)", "'dx' is f32[], so it cannot be the gradient of input 1"),
    ('{"op": "round"}', '{"op": "layer_norm"}', 6, "once.graph[1] (snap)", "cannot own state, such as 'once.1.0.weight'"),
    ('"carry": "h"', '"carry": "hh"', 17, "rnn", "unknown input 'hh'; did you mean 'h'?"),
    ('"carry": "h"', '"carry": "row"', 17, "rnn", "the input 'row' is listed twice"),
    ('"carry": "h"', '"carry": "h", "steps": 4', 17, "rnn", "needs a row for each of 4 steps, but is f32[5,4,3]"),
    ('"over": ["row"], ', "", 16, "rnn", "scan needs 'over' or 'steps'"),
    ('"over": ["row"]', '"steps": 2', 17, "rnn", "the input 'h' is f32[4,3], but output 1, its next value, is f32[5,4,3]"),
    ('{"op": "snap"}', '{"op": "batch_norm"}', 16, "rnn", "a block in a scan cannot update state"),
    ('"cosine"', '"cosin"', 21, OPTIMIZER, "unknown schedule 'cosin'; did you mean 'cosine'?"),
    ('"T_max"', '"t_max"', 21, OPTIMIZER, "did you mean 'T_max'?"),
    ('"T_max": 9', '"T_max": 9, "eta_min": -1', 21, OPTIMIZER, "'eta_min' must be finite and not negative"),
    ('"cosine", "T_max": 9', '"sequential", "schedules": [{"type": "linear"}], "milestones": [3]', 21, OPTIMIZER, "the first step of each schedule"),
]
# fmt: on


def complaint(directory, text, *options):
    __tracebackhide__ = True
    (directory / "model.json").write_text(text)
    process = gradplan("compile", "model.json", "-o", "model.gplan", *options, cwd=directory, status=1)
    assert not (directory / "model.gplan").exists()
    (message,) = process.stderr.splitlines()
    return message


FAULTS = [(GOOD, *edit) for edit in EDITS] + [(BLOCKS, *edit) for edit in BLOCK_EDITS]


@pytest.mark.parametrize(
    ("good", "old", "new", "line", "node", "cause"), FAULTS, ids=[fault[-1] for fault in FAULTS]
)
def test_fault_is_located_and_explained(good, old, new, line, node, cause, tmp_path):
    assert good.count(old) == 1
    message = complaint(tmp_path, good.replace(old, new))
    assert f"error: model.json:{line}: " + (f"node '{node}': " if node else "") in message
    assert cause in message


@pytest.mark.parametrize(("text", "cause"), [("", "unexpected end of input"), ("[]", "must be an object")])
def test_other_documents_are_refused(text, cause, tmp_path):
    message = complaint(tmp_path, text)
    assert "model.json:1: " in message
    assert cause in message


def test_blocks_that_expand_without_end_are_refused(tmp_path):
    blocks = {"b0": {"inputs": ["x"], "graph": [{"op": "detach"}]}}
    blocks |= {f"b{n + 1}": {"inputs": ["x"], "graph": [{"op": f"b{n}"}] * 8} for n in range(12)}
    model = {"format": 1, "inputs": {"x": "u8"}, "blocks": blocks, "graph": [{"op": "b12"}]}
    assert "the blocks expand to more than" in complaint(tmp_path, json.dumps(model))


def nested_blocks(depth, use):
    blocks = {"b0": {"inputs": ["x"], "graph": [{"op": "tanh"}]}}
    blocks |= {f"b{level}": {"inputs": ["x"], "graph": [use(f"b{level - 1}")]} for level in range(1, depth)}
    graph = [{"name": "y", "op": f"b{depth - 1}"}]
    entries = {"run": {"outputs": ["y"]}}
    return json.dumps(
        {"format": 1, "inputs": {"x": "f32[8]"}, "blocks": blocks, "graph": graph, "entries": entries}
    )


@pytest.mark.parametrize(
    ("use", "deepest", "cause"),
    [
        (lambda block: {"op": block}, 128, "'blocks.b128': blocks nest more than 128 deep"),
        (lambda block: {"op": "checkpoint", "block": block}, 33, "backwards nest more than 32 deep"),
    ],
)
def test_blocks_nest_only_so_deep(use, deepest, cause, tmp_path):
    assert cause in complaint(tmp_path, nested_blocks(deepest + 1, use))
    assert "more than 128 deep" in complaint(tmp_path, nested_blocks(5000, use))
    (tmp_path / "deep.json").write_text(nested_blocks(deepest, use))
    (tmp_path / "deep.gpir").write_text(
        gradplan("dump", tmp_path / "deep.json", "--after", "frontend").stdout
    )
    gradplan("compile", tmp_path / "deep.gpir", "-o", tmp_path / "deep.gplan")


def test_lines_are_counted_through_a_byte_order_mark_comments_and_crlf(tmp_path):
    text = "\ufeff// One.\n/* Two,\nthree. */" + GOOD.replace(
        '"kernel_size": 3', '"kernel_size": [3,\n0\n\n]'
    )
    assert "model.json:14: node 'c1': " in complaint(tmp_path, text.replace("\n", "\r\n"))


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ("bacth=2", "there is no size 'bacth' to set; did you mean 'batch'?"),
        ("side=6,7", "14: node 'logits': all shapes of a plan share one state, but 'logits.weight' would be"),
        ("side=2", "has a size of only 2 (with side=2)"),
        ("batch=4,0", "must be positive"),
        ("batch=" + ",".join(map(str, range(1, 66))), "more than 64 combinations"),
    ],
)
def test_bad_size_override(size, cause, tmp_path):
    assert cause in complaint(tmp_path, GOOD, "--size", size)


def test_the_manual_names_real_operators_and_all_their_attributes(tmp_path):
    manual = (ROOT / "docs/description-format.md").read_text().partition("\n## Operators\n")[2]
    rows = [row.split("|")[1:4] for row in manual.splitlines() if row.startswith("| `")]
    assert len(rows) > 30
    for operators, _, attributes in rows:
        documented = set(re.findall(r"`(\w+)(?:=[^`]*)?`", attributes))
        for operator in re.findall(r"`(\w+)`", operators):
            message = complaint(tmp_path, GOOD.replace('"neg"', f'"{operator}", "?????": 0'))
            accepted = set(message.partition("the choices are ")[2].split(", "))
            assert accepted == documented | {"name", "op", "args"}, operator
