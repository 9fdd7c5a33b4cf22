"""The statements that generated_steps.py builds its scenarios from.

A feature has variants, and a variant maps places in `generated_steps.TEMPLATE` to code. The place `anywhere`
stands for any place in the step. `states` and `parameters` add to what $S and $P may name.

Each `$X` is a hole, filled from HOLES. A numbered hole, such as `$X1`, is the same throughout its variant.
State and parameters are 4 by 4. Values that are written are always new tensors, since eager leaves a write
from overlapping memory undefined. Each hook logs under its own key, since hooks may run in another order.
"""

STATES = ["closed", "layer.average", "holder.value", "table['value']", "items[0]", "other"]
PARAMETERS = ["w", "layer.weight"]

HOLES = {
    "T": ["$S", "$S", "$P"],  # to read
    "W": ["$S", "$S", "$S", "$P.data", "$P.detach()"],  # to write
    "G": ["$P.grad"],
    "VIEW": ["[1]", "[index]", "[:, 2]", ".t()[0]", ".diagonal()", "[1:3]", ".unbind()[3]", "[None, -1]"],
    "ROW": ["$T[0].detach().cos()", "x.detach().mean(0)", "$T.detach().sum(1).tanh()", "(x.data[0] * scale)"],
    "FULL": ["$T.detach().sin()", "($T.data.t() * 0.5)", "(x.data.t() @ x.data).tanh()"],
    "WRITE": ["add_($ROW)", "mul_(0.5)", "copy_($ROW)", "zero_()", "lerp_($ROW, 0.25)", "fill_(scale)"],
    "SCALAR": ["$T.sum()", "$T[1, 2]", "x.mean()"],
    "IF": ["$SCALAR > 0.137", "$SCALAR.item() < -0.137", "(x[0] > 0.537).any()"],
    "NOW": ["counts['calls'] == 2", "counts['calls'] % 2 == 0", "counts['calls'] > 2"],
    "CLEAR": ["layer.zero_grad(); w.grad = None"],
}

LINEAR = "h = h + (h @ $T).sin()"
SQUARE = """\
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        {forward}
        return x * x

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        {backward}
        return g * x * ctx.factor, None"""
NATIVE = """\
class Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, state):
        x = x.contiguous()
        result = torch.empty_like(x)
        ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
        ctx.save_for_backward(x, y)
        {effect}
        return result @ y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g @ y.t(), x.t() @ g, None"""
BY_HAND = """\
class ByHand(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group['count'] += 1
            for p in group['params']:
                if p.grad is not None:
                    state = self.state[p]
                    {update}
optimizer = ByHand(parameters, dict(lr=0.1, count=0))"""
EACH = "for p in parameters:\n    if p.grad is not None:\n        "
GAIN = "gain = rand(4).requires_grad_()"


def each(place, *codes, **rest):
    return [{place: code, **rest} for code in codes]


def square(forward="pass", backward="pass"):
    return {
        "setup": SQUARE.format(forward=forward, backward=backward),
        "forward": "h = Square.apply(h, scale)",
    }


FEATURES = {
    "aliased arguments": [
        *each(
            "arguments", "other = x", "other = $S", "other = x.t()", states="other", anywhere="other.$WRITE"
        ),
        *each("arguments", "other = $P", "x = other = w", parameters="other", forward="h = h @ other"),
        *each("arguments", "x = $S", "x = $P.data", "x = $S.t()", anywhere="$W.$WRITE"),
        {"arguments": "other = x if i > 1 else other", "anywhere": "log.append(other is x)\nother.$WRITE"},
        {"arguments": "other = $T1", "anywhere": "log.append(other is $T1)", "forward": "h = h @ other"},
    ],
    "aliased state": [
        *each("setup", "twin = $S", "twin = $S.t()", "twin = $P.data", states="twin", anywhere="twin.$WRITE"),
        {"setup": "tied = nn.Linear(4, 4, dtype=dtype); tied.weight = $P", "forward": "h = tied(h).tanh()"},
    ],
    "views of one buffer": [
        {
            "setup": "wide = rand(4, 8)",
            "arguments": "x, other = wide[:, :4], wide[:, 4:]",
            "start": "x.$WRITE",
        },
        {"setup": "tall = rand(6, 4)", "arguments": "x, other = tall[:4], tall[2:]", "end": "other.$WRITE"},
        {
            "setup": "tall = rand(6, 4)",
            "arguments": "x, other = tall[:4], tall[2:]",
            "forward": "h = h @ other",
        },
    ],
    "writes": [
        *each("anywhere", "$W.$WRITE", "$W$VIEW.$WRITE", "$W[index] = $ROW", "$W[:, 1:3] *= 0.5"),
        *each("anywhere", "with torch.no_grad():\n    $T$VIEW.$WRITE", "$W1[$W1 > 0.137] = 0.1"),
        *each("anywhere", "$W.view(-1)[2:6].$WRITE", "torch._foreach_mul_([$W, $W], 0.5)"),
        {"start": "view = $W1$VIEW", "anywhere": "$W1.$WRITE", "end": "out['view'] = view * 2"},
        {"start": "before = $W1.clone()", "end": "$W1.$WRITE\nout['before'] = before"},
    ],
    "writes to activations": each(
        "forward",
        "h = h * 2\nh[:, 1] = h[:, 2].tanh()",
        "h = h + 1\nh[1:].mul_(0.5)",
        "h = h.clone()\nh.t()[index].add_($T[0])",
        "part = torch.zeros_like(h)\npart[:, :2] = h[:, 2:]\nh = h + part",
        "h = h + 0\nh.data.clamp_(-0.3, 0.3)",
        "h = h + 0\nwith torch.no_grad():\n    h[0] += $ROW",
    ),
    "out=": each(
        "anywhere",
        "torch.mul($FULL, 0.5, out=$W)",
        "torch.add($W1, $FULL, out=$W1)",
        "torch.mm($FULL, $FULL, out=$W)",
        "torch.sum($FULL, 0, out=$W[2])",
        "log.append(torch.tanh($FULL, out=$S1) is $S1)",
    ),
    ".data": [
        *each(
            "anywhere", "$T.data.$WRITE", "$T.data = $FULL", "$T1.data = $T1.data * 0.9", "$S.data = $S.data"
        ),
        *each("anywhere", "out['old'] = $T1.data\n$T1.data = $FULL", "out['data'] = $T.data"),
        {"start": "real = $P1.data.clone()\n$P1.data.clamp_(-0.2, 0.2)", "loss": "$P1.data.copy_(real)"},
        {"start": "real = $P1.data\n$P1.data = real.tanh()", "gradients": "$P1.data = real"},
    ],
    ".grad": [
        *each("gradients", "$G.$WRITE", "$G$VIEW.$WRITE", "$G = $FULL", "$G = None", "$G1 = $G1 * 0.5"),
        *each(
            "gradients", "out['grad'] = $G", "log.append($G.norm().item())", "$W.add_($G.tanh())", "$G = $S"
        ),
        *each("anywhere", "log.append($G is None)", "out['grad'] = $G"),
        {"clear": "$G = $FULL"},
        {"arguments": "x.requires_grad_()", "after": "log.append(x.grad)"},
        {"start": "x.requires_grad_()", "end": "out['slope'] = x.grad"},
        {
            "forward": "hidden = h * 2\nhidden.retain_grad()\nh = hidden / 2",
            "end": "out['slope'] = hidden.grad * 1",
        },
    ],
    "kept gradients": [
        *each("clear", "pass", "optimizer.zero_grad(set_to_none=False)", "if $NOW:\n    $CLEAR"),
        {"clear": "pass", "end": "optimizer.zero_grad(set_to_none=False)", "after": "log.append($G)"},
        {"clear": "held = $G1", "gradients": "log.append(held is $G1)\nout['held'] = held"},
        {"setup": "$G1 = rand(4, 4)", "clear": "held = $G1.zero_()", "gradients": "held.mul_(0.5)"},
        {"clear": "pass", "update": "if $NOW:\n    optimizer.step()\n    optimizer.zero_grad()"},
        {
            "setup": "flat = rand(2, 4, 4); w.grad, layer.weight.grad = flat",
            "clear": "flat.zero_()",
            "gradients": "flat.clamp_(-0.05, 0.05)",
        },
    ],
    "requires_grad": [
        {"start": "$P1.requires_grad_(False)", "end": "$P1.requires_grad_(True)"},
        {"start": "layer.requires_grad_($NOW)"},
        {"start": "$S1.requires_grad_()", "forward": "h = h @ $S1", "end": "$S1.requires_grad_(False)"},
        {"anywhere": "log.append(($T.requires_grad, ($T * 2).requires_grad, $T.is_leaf))"},
        {"end": "out['leaf'] = h.detach().requires_grad_()"},
    ],
    "grad modes": each(
        "forward",
        "with torch.no_grad():\n    target = layer(x)\nh = h - target",
        "with torch.set_grad_enabled($NOW):\n    extra = x @ $P\nh = h + extra.sin()",
        "with torch.no_grad(), torch.enable_grad():\n    h = h @ $P",
        "h = h + (h.sin() - h).detach()",
    ),
    "reads": [
        *each("anywhere", "log.append($SCALAR.item())", "log.append($T.tolist())", "log.append(bool($IF))"),
        *each("anywhere", "log.append($T.detach().numpy().copy())", "log.append(copy.deepcopy($T))"),
        *each("anywhere", "log.append(io.BytesIO()); torch.save([$T, layer.state_dict()], log[-1])"),
        {"anywhere": "log.append($T1.sum().item())\n$T1.data.$WRITE\nlog.append($T1.sum().item())"},
        {"gradients": "log.append($P1.tolist())", "end": "log.append($P1.tolist())"},
        *each("end", "log.append(loss.item())", "log.append(copy.deepcopy(layer.state_dict()))"),
        *each("loss", "log.append(float(loss.detach()))", "assert torch.isfinite(loss)"),
        *each(
            "forward", "h = h * $SCALAR.tanh().item()", "h = h + torch.tensor($T.tolist(), dtype=dtype)[0]"
        ),
    ],
    "printing": [
        *each("anywhere", "print(format($SCALAR + 0.137, '.3f'))", "print($T.detach().tanh() + 2.137)"),
        *each("end", "print('call', counts['calls'], f'{loss:.3f}')", "print(tuple(h.shape), h.dtype)"),
    ],
    "branches": [
        *each("forward", "if $IF:\n    h = h.sin()", "h = h * 2 if $IF else h @ $T", "if $NOW:\n    h = -h"),
        *each("anywhere", "if $IF:\n    $W.$WRITE", "if $IF:\n    counts['taken'] = counts['calls']"),
        *each("update", "if loss > 0.337:\n    optimizer.step()"),
        *each("loss", "if $IF:\n    return out"),
        *each("forward", "while h.abs().max() > 0.637:\n    h = h * 0.5", "h = h + $T[int(x[0].argmax())]"),
    ],
    "changing numbers": [
        *each("forward", "h = h * scale", "h = h.clamp(max=scale)", arguments="scale = 0.3 + 0.1 * i"),
        *each("forward", "h = h * scale + scale", arguments="scale = (1, 1.0, True, 0.0, 2, 0.5)[i]"),
        *each(
            "forward", "h = h + $T[index]", "h = h.roll(index, 1)", "h = h * index", arguments="index = i % 2"
        ),
        *each("forward", "h = h / counts['calls']", "h = h * chance.random()", "h = h + next(stream)"),
        {"anywhere": "$W[index].add_($ROW, alpha=scale)", "arguments": "index, scale = i % 4, 1 / (i + 1)"},
        *each(
            "anywhere",
            "$W[index : index + 2].$WRITE",
            "$W[..., index : index + 2] = $FULL[:, :2]",
            "out['rows'] = $T[None, index : index + 2]",
            "out['row'] = $W[index - 4].unsqueeze(0)",
            "log.append($T[index:, index].tolist())",
            arguments="index = i % 4",
        ),
        {
            "forward": "h = h + $T[index : index + 2].sum(0) * h[:, index:][:, :1]",
            "arguments": "index = i % 4",
        },
        {"forward": "h = h * holder.weight", "change": "holder.weight = 0.25"},
    ],
    "torch.tensor": each(
        "forward",
        "h = h + torch.tensor([counts['calls'], 1, 2, scale], dtype=dtype) / 4",
        "h = h * torch.tensor(chance.random(), dtype=dtype)",
        "h = h[:, torch.tensor(chance.sample(range(4), 4))]",
        "h = h[:, chance.sample(range(4), 4)]",
        "h = h + torch.full((4,), chance.random(), dtype=dtype)",
        "h = h + h.new_tensor([chance.random()]).mul_(2)",
    ),
    "NumPy": [
        *each(
            "anywhere",
            "array[:] *= 0.5",
            "shared.$WRITE\nlog.append(array.copy())",
            "out['first'] = shared * 2\narray[1] += 0.25\nout['second'] = shared * 2",
            "torch.from_numpy(array)$VIEW.$WRITE",
            "out['copy'] = torch.tensor(array)\narray[:] += 0.25",
            "out['alias'] = torch.as_tensor(array)",
            setup="array = rand(4, 4).numpy().copy(); shared = torch.from_numpy(array)",
            states="shared",
        ),
        *each("anywhere", "$W.numpy()[0] += 0.25", "out['array'] = $W.numpy()"),
        {"setup": "window = $S1.numpy()", "start": "$S1.$WRITE", "end": "log.append(window.copy())"},
        {"start": "window = $S1.numpy()", "end": "$S1.$WRITE\nlog.append(window.copy())"},
        {"start": "made = $FULL\nmade.numpy()[2] = 0.25", "forward": "h = h @ made"},
    ],
    "backward": each(
        "backward",
        "loss.backward(retain_graph=True)\nh.sin().mean().backward()",
        "loss.backward(inputs=[$P])",
        "h.backward(h.detach().cos() / 8)",
        "torch.autograd.backward([loss, $P.square().mean()])",
        "loss.backward()\nlayer(x).cos().mean().backward()",
        "loss.backward(create_graph=True)\nout['curve'] = torch.autograd.grad($G.square().sum(), w)[0]",
        "w.grad, layer.weight.grad = torch.autograd.grad(loss, [w, layer.weight])",
    ),
    "grad": each(
        "loss",
        "(g,) = torch.autograd.grad(loss, $P, create_graph=True)\nloss = loss + g.square().sum()",
        "out['slope'] = torch.autograd.grad(loss, $P, retain_graph=True)[0]",
        "log.append(torch.autograd.grad(h.sum(), $P, retain_graph=True)[0].norm().item())",
        "log.append(torch.autograd.grad(w.sum(), layer.bias, allow_unused=True))",
        "z = x.detach().requires_grad_()\n"
        "loss = loss + torch.autograd.grad(layer(z).sin().sum(), z, create_graph=True)[0].square().mean()",
    ),
    "custom Functions": [
        square(),
        square(forward="counts['forward'] = counts.get('forward', 0) + 1"),
        square(backward="counts['backward'] = counts.get('backward', 0) + 1"),
        square(backward="seen['square'].append(g.sum().item())"),
        square(backward="g = g * holder.weight") | {"change": "holder.weight = 2.0"},
        square(backward="spare.add_(g.detach().mean())"),
    ],
    "tensor hooks": [
        *each(
            "forward",
            "h.register_hook(lambda g: g * scale)",
            "h.register_hook(lambda g: g / counts['calls'])",
            "h.register_hook(lambda g: seen['activation'].append(g.detach() * 1))",
            "h.register_hook(lambda g: seen['activation'].append(g.norm().item()))",
            "h.register_hook(lambda g: -g).remove()",
        ),
        *each(
            "setup",
            "handle = $P.register_hook(lambda g: g.clamp(-0.02, 0.02))",
            "handle = $P.register_hook(lambda g: seen['leaf'].append(g.detach().clone()))",
            "handle = $P.register_post_accumulate_grad_hook(lambda p: seen['leaf'].append(p.grad.tolist()))",
            change="handle.remove()",
        ),
        {"start": "handle = $P.register_hook(lambda g: g * 2)", "gradients": "handle.remove()"},
        {"change": "$P.register_hook(lambda g: g * holder.weight)"},
    ],
    "module hooks": [
        {place: code}
        for place in ("setup", "change")
        for code in (
            "layer.register_forward_hook(lambda module, inputs, y: y * 0.5)",
            "layer.register_forward_hook(lambda module, inputs, y: seen['forward'].append(y.detach()))",
            "layer.register_forward_pre_hook(lambda module, inputs: inputs[0] + holder.weight)",
            "layer.register_full_backward_hook(lambda _, gx, gy: seen['module'].append(gy[0].data.sum()))",
            "layer.register_full_backward_pre_hook(lambda _, gy: (gy[0] * holder.weight,))",
            "optimizer.register_step_post_hook(lambda *_: seen['optimizer'].append(w.sum().item()))",
        )
    ],
    # They use only `gain`: eager recomputes with whatever the tensors hold by then.
    "checkpoints": each(
        "forward",
        "h = checkpoint(lambda t: (t * gain).sin(), h, use_reentrant=False)",
        "h = checkpoint(lambda t, s: (t * gain).sin() * s, h, scale, use_reentrant=True)",
        setup=GAIN,
    ),
    "norms": [
        {
            "setup": "norm = nn.BatchNorm1d(4, eps=0.1, dtype=dtype)",
            "forward": "h = norm(h)",
            "change": change,
        }
        for change in ("norm.eval()", "norm.momentum = None", "norm.reset_running_stats()")
    ],
    "stock optimizers": [
        {"setup": f"optimizer = torch.optim.{optimizer}"} | more
        for optimizer in (
            "SGD(parameters, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01)",
            "Adam(parameters, 0.01, eps=1e-3)",
            "AdamW([dict(params=[w], lr=0.02), dict(params=layer.parameters())], eps=1e-3, foreach=True)",
            "RMSprop(parameters, 0.01, eps=1e-3, momentum=0.5)",
        )
        for more in (
            {},
            {"anywhere": "out['state'] = dict(optimizer.state.get($P, {}))"},
            {"end": "log.append(copy.deepcopy(optimizer.state_dict()))"},
            {"end": "for value in optimizer.state[$P].values():\n    value.mul_(2)"},
            {"anywhere": "if $NOW:\n    optimizer.state.clear()"},
            {"change": "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))"},
            {"update": "optimizer.step()\noptimizer.step()"},
        )
    ],
    "schedules": [
        {"ready": "scheduler = lr_scheduler.ExponentialLR(optimizer, 0.8)", "end": "scheduler.step()"},
        {"ready": "scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)", "after": "scheduler.step()"},
        {"ready": "scheduler = lr_scheduler.LambdaLR(optimizer, lambda n: n / 4)", "end": "scheduler.step()"},
        {
            "ready": "scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)",
            "end": "scheduler.step(loss.detach())",
        },
        {"anywhere": "optimizer.param_groups[0]['lr'] = 0.05 / counts['calls']"},
    ],
    "updates by hand": [
        *each(
            "update",
            EACH + "p.data -= 0.1 * p.grad.data",
            EACH + "p.data = p.data - scale * p.grad.data",
            EACH + "with torch.no_grad():\n            p.sub_(p.grad.mul_(0.1))",
        ),
        *each(
            "setup",
            BY_HAND.format(update="p.add_(p.grad, alpha=-group['lr'] / group['count'])"),
            BY_HAND.format(update="state['m'] = state.get('m', 0) * 0.5 + p.grad; p -= 0.1 * state['m']"),
            BY_HAND.format(update="p -= 0.1 * state.setdefault('m', torch.zeros_like(p)).lerp_(p.grad, 0.5)"),
        ),
    ],
    "clipping": each(
        "gradients",
        "nn.utils.clip_grad_norm_(parameters, 0.1)",
        "out['norm'] = nn.utils.clip_grad_norm_(parameters, scale)",
        "log.append(nn.utils.clip_grad_norm_(parameters, 0.1, error_if_nonfinite=True).item())",
        "nn.utils.clip_grad_value_(parameters, 0.02)",
    ),
    "escapes": [
        *each(
            "anywhere", "holder.value = $FULL", "table['value'] = $S", "items[0] = $S.t()", "closed = $FULL"
        ),
        *each("anywhere", "layer.average = layer.average * 0.5 + $FULL", "items.insert(0, $FULL)"),
        *each("anywhere", "closed, holder.value = holder.value, closed", "w.note = $FULL"),
        *each("anywhere", "if $NOW:\n    log.append($FULL)", "out['same'] = $T", "out['view'] = $W$VIEW"),
        *each("anywhere", "out['copy'] = $W.clone()", "out['a'], out['b'] = $W1 * 1, $W1 * 1"),
        *each("anywhere", "out['a'] = out['b'] = $FULL", "out['zeros'] = torch.zeros(4, dtype=dtype)"),
        *each(
            "end", "out['h'] = h", "log.append(loss)", "holder.last = h.detach()\nout['row'] = holder.last[1]"
        ),
        {"forward": "h = h + holder.carry\nholder.carry = h.detach().mean(0)", "setup": "holder.carry = 0.0"},
        {"end": "out['next'] = $FULL", "arguments": "other = out.get('next', other)", "states": "other"},
    ],
    "differentiated later": [
        {"end": f"out['live'] = {live}", "after": f"if 'live' in out:\n    {later}"}
        for live in ("(x.detach() @ $P).sin()", "layer(x.detach()).tanh()[1]")
        for later in (
            "log.append(out['live'].requires_grad)",
            "out['live'].sum().backward()",
            "g = torch.autograd.grad(out['live'].sum(), parameters, create_graph=True, allow_unused=True)\n"
            "    sum(each.square().sum() for each in g if each is not None).backward()",
        )
    ]
    + [
        {"backward": "pass", "update": "pass", "after": "if 'loss' in out:\n    out['loss'].backward()"},
        {"setup": GAIN, "arguments": "x = x * gain", "after": "log.append(gain.grad * 1)"},
    ],
    "exceptions": [
        *each("anywhere", "if $NOW:\n    raise Skip(counts['calls'])", "if $IF:\n    raise Skip('by value')"),
        {"anywhere": "if $NOW:\n    $W.$WRITE\n    raise Skip($FULL)"},
        {"anywhere": "try:\n    $T @ x[0, :3]\nexcept RuntimeError:\n    log.append('caught')"},
    ],
    "reseeding": each(
        "forward",
        "torch.manual_seed(index)\nnoise = torch.randn_like(h)\ntorch.manual_seed(index)\n"
        "h = h + (noise - torch.randn_like(h))",
        "bits = torch.get_rng_state()\nnoise = torch.rand_like(h)\ntorch.set_rng_state(bits)\n"
        "h = h + (noise - torch.rand_like(h))",
        "source = torch.Generator().manual_seed(counts['calls'])\nnoise = torch.randn(4, generator=source)\n"
        "h = h + (noise - torch.randn(4, generator=source.manual_seed(counts['calls'])))",
        "log.append(torch.equal(torch.rand(4), torch.rand(4)))",
    ),
    "missing operators": [
        *each("forward", "h = h @ torch.linalg.matrix_exp($T / 4)", "h = h + torch.linalg.svdvals(h)[0]"),
        *each(
            "anywhere",
            "if $NOW:\n    out['power'] = torch.linalg.matrix_exp($FULL)",
            "torch.linalg.svdvals($FULL, out=$W[1])",
            "$W.copy_(torch.linalg.matrix_exp($FULL / 4).mul_(0.5))",
            "if $NOW:\n    $W.apply_(abs)",
        ),
    ],
    "shapes from data": [
        *each(
            "forward",
            "h = h + h[h > 0.137].sum() / 8",
            "h = h + $T[x[0] > 0.137].sum(0)",
            "h = h + h[:, : (x[0] > 0.137).sum()].sum() / 8",
            "h = h + 0\nchosen = x[0] > 0.137\nh[:, chosen] = h[:, chosen].sin()",
        ),
        *each("anywhere", "out['chosen'] = $T1[$T1 > 0.137]", "log.append((x > 0.137).nonzero())"),
    ],
    "extensions": [
        {"setup": NATIVE.format(effect=effect), "forward": "h = Native.apply(h, $T, spare)"}
        for effect in ("pass", "ctypes.memset(state.data_ptr(), 0, state.itemsize)", "state.mul_(0.5)")
    ],
}

RARE = {"views of one buffer", "reseeding", "checkpoints", "norms"}
COMMON = {"writes", "reads", "escapes", ".grad", ".data", "aliased arguments", "stock optimizers"}
"""These are drawn most often, and may be drawn twice."""

# In float32, rounding could change a branch or a printed digit.
NEED_FLOAT64 = {"branches", "printing", "exceptions", "schedules", "reads", "writes"}

NUMBERS = ["scale = 0.3 + 0.1 * i", "scale = 1 / (i + 2)", "index, scale = i // 3, 0.9**i"]

CHANGES = [
    "$W.$WRITE",
    "$T.data = rand(4, 4)",
    "closed = rand(4, 4); holder.value = rand(4, 4).t()",
    "table['value'] = items[0] = layer.average",
    "layer.weight = nn.Parameter(rand(4, 4))",
    "layer.eval()",
    "layer.requires_grad_(False)",
    "layer.bias.requires_grad_(False)",
    "layer.load_state_dict({name: rand(*value.shape) for name, value in layer.state_dict().items()})",
    "optimizer.param_groups[0]['lr'] = 0.03",
    "optimizer.param_groups[0]['weight_decay'] = 0.1",
    "$G = rand(4, 4)",
    "$CLEAR",
    "rows = 2",
]
