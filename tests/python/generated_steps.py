"""Turns a seed into the source of a scenario: some state, a step, and several calls with changes between."""

import ast
import random
import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass

from step_features import (
    CHANGES,
    COMMON,
    FEATURES,
    HOLES,
    LINEAR,
    NEED_FLOAT64,
    NUMBERS,
    PARAMETERS,
    RARE,
    STATES,
)
from step_observations import UnfitScenario, observe_eager

TEMPLATE = """\
import collections, copy, ctypes, io, random, types
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

class Skip(Exception):
    pass

def scenario(wrap, observe):
    @constants
    torch.manual_seed(seed)
    data, chance = torch.Generator().manual_seed(seed + 1), random.Random(seed)
    rand = lambda *shape: torch.rand(shape, generator=data, dtype=dtype) * 2 - 1
    layer, w = nn.Linear(4, 4, dtype=dtype), rand(4, 4).requires_grad_()
    layer.register_buffer('average', rand(4, 4))
    closed, spare, items, table = rand(4, 4), rand(4), [rand(4, 4)], {'value': rand(4, 4)}
    holder, stream = types.SimpleNamespace(value=rand(4, 4), weight=0.5), iter(rand(8, 4))
    log, seen, counts = [], collections.defaultdict(list), {'calls': 0}
    parameters = [w, *layer.parameters()]
    optimizer = torch.optim.SGD(parameters, 0.1)
    other = rand(4, 4)
    @setup
    @ready

    def step(x, other, index, scale):
        nonlocal closed
        out = {}
        counts['calls'] += 1
        @clear
        @start
        h = (layer(x) @ w).tanh() if layer.training else layer(x) @ w
        @forward
        loss = out['loss'] = (h - 0.25).square().mean()
        @loss
        @backward
        @gradients
        @update
        @end
        return out

    step, out, rows = wrap(step), {}, 4
    for i in range(calls):
        @change
        x, other, index, scale = rand(rows, 4), rand(4, 4), 1, 0.5
        @arguments
        try:
            out = step(x, other, index, scale)
        except Skip as error:
            out = {'error': error.args}
        @after
        observe(locals())
"""
DEFAULTS = {"clear": "$CLEAR", "backward": "loss.backward()", "update": "optimizer.step()"}
"""A variant replaces these, and adds to the other places."""
ANYWHERE = ["start", "forward", "loss", "gradients", "end"]
ATTEMPTS_WITH_THE_SAME_FEATURES = 10


@dataclass
class Scenario:
    seed: int
    features: list[str]
    source: str
    tolerance: float
    expected: list[dict]  # what eager shows after each call


def fill(code, choices, chance, numbered):
    def replacement(hole):
        if hole[0] in numbered:
            return numbered[hole[0]]
        text = fill(chance.choice(choices[hole[1]]), choices, chance, numbered)
        return numbered.setdefault(hole[0], text) if hole[2] else text

    return re.sub(r"\$([A-Z]+)(\d?)", replacement, code)


def write_source(features, dtype, chance):
    variants = [{"arguments": chance.choice(NUMBERS)}] if chance.random() < 0.4 else []
    variants += [chance.choice(FEATURES[name]) for name in features if name in FEATURES]
    variants.append({"forward": LINEAR})
    variants += [{"change": chance.choice(CHANGES)} for _ in range(chance.choice([0, 1, 1, 2]))]
    # With few names to choose from, the statements meet in the same tensors.
    choices = HOLES | {
        "S": chance.sample(STATES, 2) + [each["states"] for each in variants if "states" in each],
        "P": PARAMETERS + [each["parameters"] for each in variants if "parameters" in each],
    }
    places = defaultdict(list)
    for variant in variants:
        numbered = {}
        for place, code in variant.items():
            place = chance.choice(ANYWHERE) if place == "anywhere" else place
            places[place].append(fill(code, choices, chance, numbered))
    for place, code in DEFAULTS.items():
        places[place] = places[place][-1:] or [fill(code, choices, chance, {})]
    chance.shuffle(places["forward"])

    # Calls are left after the changes, since a new path is compiled only when it comes again.
    calls = chance.choice([4, 5, 6, 6])
    if places["change"]:
        changes = textwrap.indent("\n".join(places["change"]), "    ")
        places["change"] = [f"if i == {chance.randint(1, calls - 2)}:\n{changes}"]
    if "changing sizes" in features:
        calls = 8
        places["change"].append("rows = (4, 6, 7, 5, 3, 9, 6, 2)[i]")
    places["constants"] = [f"seed, calls, dtype = {chance.randrange(10**6)}, {calls}, torch.{dtype}"]

    def lines(marker):
        return "".join(textwrap.indent(code, marker[1]) + "\n" for code in places[marker[2]])

    source = re.sub(r"^( +)@(\w+)\n", lines, TEMPLATE, flags=re.MULTILINE)
    return with_forward_apart(source) if "only the forward pass" in features else source


def with_forward_apart(source):
    """It is wrapped in place of the step, as a module is. The two share their variables."""
    start, end = source.index("        h = (layer(x)"), source.index("        loss = out['loss']")
    forward, signature = source[start:end] + "        return out\n", "(x, other, index, scale)"
    step = ast.parse(
        textwrap.dedent(source[source.index("    def step(x") : source.index("    step, out, rows")])
    )
    names = {x.id for x in ast.walk(step) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    shared = f"        nonlocal closed\n        global {', '.join(sorted(names - {'closed'}))}\n"
    source = f"{source[:start]}        forward{signature}\n{source[end:]}".replace(
        "        nonlocal closed\n", shared
    )
    source = source.replace(
        "    def step(x", f"    @wrap\n    def forward{signature}:\n{shared}{forward}\n    def step(x"
    )
    return source.replace("step, out, rows = wrap(step), {}, 4", "out, rows = {}, 4")


def generate(seed):
    """Statements can clash, as when one overwrites what backward needs. Such a draw is made again."""
    chance = random.Random(seed)
    weights = [1 if name in RARE else 5 if name in COMMON else 3 for name in FEATURES]
    while True:
        features = chance.choices(list(FEATURES), weights, k=chance.choice([2, 3, 3, 4, 4, 6]))
        features = [name for n, name in enumerate(features) if name in COMMON or name not in features[:n]]
        features += ["only the forward pass"] * (chance.random() < 0.25)
        features += ["changing sizes"] * (seed % 5 == 3)
        is_float32 = chance.random() < 0.2 and NEED_FLOAT64.isdisjoint(features)
        dtype, tolerance = ("float32", 1e-3) if is_float32 else ("float64", 1e-9)
        for _ in range(ATTEMPTS_WITH_THE_SAME_FEATURES):
            source = write_source(features, dtype, chance)
            if "use_reentrant=True" in source and "backward(create_graph=True)" in source:
                continue  # eager drops terms of the second derivative there
            try:
                return Scenario(seed, features, source, tolerance, observe_eager(source, tolerance))
            except UnfitScenario:
                continue
