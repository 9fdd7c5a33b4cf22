"""Matches a call's entries against the tree, and records those that are new."""

import threading
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._capture.base.arguments import ArgumentNames, FlatArguments
from .._capture.base.locations import is_model_code, line_in_module
from .._capture.base.modes import Modes
from .._capture.base.reachable import Reachable
from .._capture.base.seeds import draw_seed
from .._capture.base.trees import RunTimeNumber
from .._capture.log import proxies
from .._capture.log.entries import Contents, Layout, Marker, ObjectRef, Ref, TensorRef, fill, parts_of
from .._capture.tracing.feed import Request
from .._capture.tracing.names import Names
from .._capture.tracing.tracer import Tracer
from .._errors import CaptureError, InternalError
from .._execution.peers import seed_mask
from .keys import Beneath, Decoder, Diversion, Keys, ref_at
from .novelty import Novelty, describe_novelty
from .paths import NEW_PATH, Paths
from .rehearsal import Rehearsal
from .shared_memory import SharedMemory
from .sizes.following import Follower
from .sizes.templates import outline
from .tree import Cause, Node
from .watching import Watch

_ALWAYS_VARYING = (Marker.STEP, Marker.OWN_STEP, Marker.SYMBOL)
_PASSES = (Marker.BACKWARD, torch.autograd.grad)
_LACKS = ("operator", "dtype", "data_dependence")
_MOST_COMPILED_BYTES = 4096  # more data than this is an input from the start


class InEager(Diversion):
    """The call goes on in eager, where the torch call must now be made for real."""


class Lacking(Diversion):
    """The compiler lacks the torch call, which has not been logged."""

    cause: Cause

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Matcher(Keys):
    """Its methods expect that no torch function comes back to the call's own mode."""

    def __init__(
        self, paths: Paths, args: Sequence[Any], kwargs: Mapping[str, Any], rehearsal: Rehearsal | None
    ) -> None:
        super().__init__()
        self.paths, self.args, self.kwargs, self.rehearsal = paths, args, kwargs, rehearsal
        self.is_symbolic = rehearsal is not None and rehearsal.is_symbolic
        self.node, self.trail = paths.root(), paths.trail
        self.lock = threading.RLock()
        self.acquire, self.release = self.lock.acquire, self.lock.release
        self.replacements = paths.options.replacements
        self.operator_modes = 0  # how many may be on PyTorch's stack
        self.held: list[Any] = []  # the proxies that no node keeps
        self.flags: dict[int, bool] = {}  # by id: an outside tensor's `requires_grad`, as the log has set it
        self.shared = SharedMemory()
        self.is_eager = False
        self.is_beneath = False  # whether the entry that is coming was called by PyTorch's own C++
        self.failure: BaseException | None = None  # it ends the call even if the step catches it
        self.novelty: Novelty | None = None  # once the call is recording
        self.first_new_line: Any = None
        self.follower = Follower(paths.families, self.node)
        self.is_sample = False  # whether it is recorded to learn how its sizes change
        self.compile_seconds = 0.0
        self.waiting_seconds = 0.0  # for the recorder, the compiler and the plan
        self.is_running_python = False
        self.given_seeds: Iterator[int] | None = None  # while it repeats the draws of an earlier call
        self._watch: Watch | None = None
        self.new_symbol: Callable[[Layout], RunTimeNumber]
        self._tracer: Tracer | None = None
        self._names: Names | None = None
        self._path: list[Node] = []  # as far as `_sites` has counted it
        self._sites: Counter[Hashable] = Counter()
        self._lacked: dict[Hashable, Cause] = {}

    @abstractmethod
    def leave(self, cause: Cause) -> NoReturn:
        """Goes on in eager and raises InEager, or else raises a CaptureError."""

    @abstractmethod
    def in_eager(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Takes an entry that comes after `leave`."""

    @abstractmethod
    def on_misled(self, cause: Cause) -> None:
        """Python is about to run code that proxies would mislead."""

    @abstractmethod
    def log_changes(self, positions: list[int]) -> None:
        """Of shared memory."""

    @abstractmethod
    def land_writes(self, node: Node) -> None:
        """To shared memory."""

    def _find(self, key: Any, may_lack: bool) -> Node | None:
        """For an entry that is not simply the last call's. Gives None if others have had to come first."""
        parent = self.node
        node = parent.latest = parent.edges.get(key) if parent.edges else None
        if node is not None and node.is_checked:
            node = self._variant(node)
        if node is None and self.follows_families:
            node = self.follower.next(parent, key, self)
        if self.shared and (changed := self.shared.changed(self._roots_used(node, key))):
            self._rewind()
            self.log_changes(changed)
            return None
        return node or self._miss_unwatched(key, may_lack and not self.paths.is_strict)

    @property
    def follows_families(self) -> bool:
        return bool(self.paths.families.buckets) and self.novelty is None and self.may_use_families

    @property
    def may_use_families(self) -> bool:
        return self.rehearsal is None or self.rehearsal.follows_families

    def _rewind(self) -> None:
        self.rewind(self.node.counts)
        for position in [each for each in self.shared if each >= len(self.tensors)]:
            del self.shared[position]

    def _roots_used(self, node: Node | None, key: Any) -> frozenset[int] | None:
        if key[0] in _PASSES or self.shared.is_entangled:
            return None  # a backward pass may have saved any
        if node is not None:
            return node.touches
        positions = [each.index for each in parts_of(key[2:], TensorRef)]
        return frozenset((*positions, *map(self.root_of, positions)))

    def owner_of(self, position: int) -> Node | None:
        """The node that has made it."""
        node: Node | None = self.node
        while node is not None and node.first_made > position:
            node = node.parent
        return node if node is not None and position < node.first_made + len(node.made) else None

    def root_of(self, position: int) -> int:
        owner = self.owner_of(position)
        return position if owner is None else owner.roots[position - owner.first_made]

    def _variant(self, first: Node) -> Node | None:
        numbers = self.numbers[self.node.counts[1] :]
        node: Node | None = first
        while node is not None:
            if node.numbers is None or node.numbers == numbers:
                if not node.guards or all(each.holds(self) for each in node.guards):
                    return node
            elif node.site not in self.paths.pinned:
                self.paths.varying.add(node.site)
                self.paths.forget(node)
                self._begin_recording(Novelty(f"a number that changes at {node.line}", is_revision=True))
                return None
            node = node.other
        return None

    # Results

    def _answer(self, node: Node) -> Any:
        self.node = node
        if node.made:
            made = node.pool or [
                self.new_symbol(x) if x.device is None else proxies.new_proxy(x) for x in node.made
            ]
            if not node.is_reusable:
                self.held += made
            elif node.is_simple and node.leaves is None:
                node.proxy = made[0]
            else:
                node.pool = made
            for each in made:
                self.add(each)
        if node.draws:
            self._draw(node)
        for position, layout in node.updates:
            if type(tensor := self.tensors[position]) is proxies.Proxy:
                proxies.update(tensor, layout)
            else:
                self.flags[id(tensor)] = layout.requires_grad
        result = node.result
        if type(result) is TensorRef:
            result = self.tensors[result.index]
        elif result is not None:
            result = result.copy() if type(result) is np.ndarray else fill(result, self._tensor_at)
        if self.shared and node.writes:
            self.land_writes(node)
        if node.leaves is not None:
            self.leave_quietly(node.leaves)
        return result

    def _tensor_at(self, ref: TensorRef) -> Any:
        return self.tensors[ref.index]

    def leave_quietly(self, cause: Cause) -> None:
        try:
            self.leave(cause)
        except InEager:
            return

    def _draw(self, node: Node) -> None:
        assert node.device is not None
        ref = node.kwargs.get("generator")
        generator = self.objects[ref.index] if type(ref) is ObjectRef else None
        is_ranked = (
            self.paths.is_strict or self.paths.options.replicas
        )  # else the seeds are the user's, as in eager
        mask = seed_mask() if node.is_replicated and is_ranked else 0
        if self.given_seeds is not None:
            self.seeds += [next(self.given_seeds, 0) for _ in range(node.draws)]
            return
        self.seeds += [
            0 if self.rehearsal else draw_seed(generator, node.device) ^ mask for _ in range(node.draws)
        ]

    # New entries

    def start_watch(self) -> None:
        if self._watch is None and self.is_running_python:
            self._watch = Watch(self.on_misled, self.rehearsal.on_builtin if self.rehearsal else None)

    def stop_watch(self) -> None:
        if self._watch is not None and self._watch.thread == threading.get_ident():
            self._watch.pause()
            self._watch = None

    def _miss_unwatched(self, key: Any, may_lack: bool) -> Node:
        if self._watch is not None:
            self._watch.pause()
        try:
            return self._miss(key, may_lack)
        finally:
            if self._watch is not None:
                self._watch.resume()

    def _miss(self, key: Any, may_lack: bool) -> Node:
        parent, function = self.node, key[0]
        if type(function) is FunctionType and is_model_code(function.__code__.co_filename):
            self._rewind()
            raise Beneath  # it is not PyTorch's own, and so need not be pure
        exit_key = self._exit_key(key)
        if isinstance(cause := (parent.exits or {}).get(exit_key), Cause):
            self._refuse_entry(cause, may_lack)
        if may_lack and self.follows_families and (cause := self.follower.lacks(parent, key, self)):
            self._refuse_entry(cause, may_lack)
        node = self._decode(key)
        if self.novelty is None:
            self._decide(node, exit_key)
        # A refusal ends the recording, so that to meet it again in each layer would take quadratic time.
        if may_lack and self._lacked and (cause := self._lacked.get(self._likeness(node))) is not None:
            parent.exit_to(exit_key, cause)
            self._refuse_entry(cause, may_lack)
        try:
            self._record(node)
        except (InternalError, KeyboardInterrupt) as error:
            self.failure = error
            raise
        except Exception as error:
            if isinstance(error, CaptureError):
                cause = Cause.of(error)
            elif self.paths.may_run_eagerly:  # eager words it best
                cause = Cause(str(node.line), f"this raises {type(error).__name__}", "usage")
            else:
                self._rewind()
                raise
            if is_lacking := may_lack and cause.reason in _LACKS:
                self._lacked[self._likeness(node)] = cause
            if self.paths.may_run_eagerly or is_lacking:
                parent.exit_to(exit_key, cause)
            self._refuse_entry(cause, may_lack)
        parent.add(node)
        return node

    def _likeness(self, node: Node) -> Hashable:
        def describe(ref: Ref) -> Any:
            tensor = self.tensors[ref.index] if type(ref) is TensorRef else None
            return tensor is None or tensor.is_nested or (tensor.dtype, tensor.shape)

        return node.line, node.function, repr(fill((node.args, node.kwargs), describe))

    def _refuse_entry(self, cause: Cause, may_lack: bool) -> NoReturn:
        if may_lack and cause.reason in _LACKS:
            self._rewind()
            raise Lacking(cause)
        self._leave_before_entry(cause)

    def _leave_before_entry(self, cause: Cause) -> NoReturn:
        self._rewind()
        self.leave(cause)

    def _exit_key(self, key: Hashable) -> Hashable:
        """Where nodes have the key but do not serve the numbers, it also says what would."""
        if (node := self.node.edges.get(key)) is None:
            return key
        if node.numbers is not None:
            return key, repr(self.numbers[self.node.counts[1] :])
        return key, *(each.outcome(self) for each in node.guards)

    def _decode(self, key: Any) -> Node:
        parent, decoder = self.node, Decoder(self.node.counts)
        args, kwargs = decoder.arguments(key)
        node = Node(key[0], args, kwargs, Modes.now(), line_in_module(), decoder.admitted, len(self.tensors))
        node.parent, node.depth, node.key, node.is_beneath = parent, parent.depth + 1, key, self.is_beneath
        return node

    def _decide(self, node: Node, exit_key: Hashable) -> None:
        """Between recording the new path and finishing this call in eager."""
        paths, parent = self.paths, self.node
        has_choice = paths.may_run_eagerly and (paths.recordings or paths.owner is not None)
        if has_choice and paths.is_full:
            self._leave_before_entry(self.too_many_paths(describe_novelty(node, self).why, node))
        if parent.is_loose or self._has_other_sizes(node.key):
            self.choose_to_sample(exit_key not in (parent.exits or ()))
        if has_choice and not self.is_sample:
            # A rank that caught up would take all the others with it.
            is_first = (parent.exits or {}).get(
                exit_key, paths.epoch
            ) == paths.epoch and not paths.is_replicated
            if is_first and paths.is_small(parent.eager_bytes, self.argument_bytes()):
                parent.exit_to(exit_key, paths.epoch)
                self.leave_for_new_path(node.line, lambda: describe_novelty(node, self).why)
        self._begin_recording(describe_novelty(node, self))
        self.first_new_line = node.line

    def leave_for_new_path(self, line: Any, change: Callable[[], str]) -> NoReturn:
        paths, cause = self.paths, Cause(str(line), NEW_PATH, "usage")
        if paths.tally.eager_calls[cause] == paths.options.max_plans or paths.is_last_try:
            obstacle = paths.families.obstacle
            exact = f". Each size needs a plan of its own, because {obstacle}" if obstacle else ""
            paths.warn(f"{line}: the step keeps taking new paths, for {change()}{exact}")
        self._leave_before_entry(cause)

    def _has_other_sizes(self, key: Hashable) -> bool:
        """Than an edge that it is like in all else."""
        edges, form = self.node.edges, outline(key, [])
        return key not in edges and any(outline(each, []) == form for each in edges)

    def choose_to_sample(self, are_sizes_new: bool) -> None:
        """For a call that no family serves, though its sizes have changed."""
        paths = self.paths
        if (
            self.rehearsal is None
            and not self.follower.is_settled
            and not paths.options.settings.get("trace_nan")
        ):
            if are_sizes_new:
                paths.families.note_change(paths.epoch)
            self.is_sample = paths.families.wants_sample(paths.epoch)
        paths.recordings += self.node.is_loose and not self.is_sample  # so that the tree stays bounded
        self.node.attach()

    def too_many_paths(self, change: str, node: Node) -> Cause:
        count = sum(each.is_counted for each in self.paths.plans)
        return Cause(
            str(node.line),
            f"the step has {count} plan{'s' * (count != 1)} already, and this would need another, for "
            f"{change}. Choose with torch.where, pad inputs to a few shapes, or raise max_plans",
            "too_many_plans",
        )

    def _begin_recording(self, novelty: Novelty) -> None:
        if self.novelty is None:
            self.paths.recordings += 1
            self.start_watch()
        self.novelty = self.novelty or novelty
        self.novelty.is_revision |= novelty.is_revision

    def arguments(self) -> FlatArguments:
        return FlatArguments(self.args, self.kwargs, self.paths.is_strict)

    def argument_bytes(self) -> int:
        leaves = self.arguments().leaves
        return sum(x.numel() * x.itemsize for x in leaves if isinstance(x, Tensor))

    def _record(self, node: Node) -> None:
        paths, parent = self.paths, self.node
        self._count_sites()
        place = (node.line, node.function)
        node.site = site = (*place, self._sites[place])
        numbers = self.numbers[parent.counts[1] :]
        if self.is_symbolic and any(
            isinstance(self.tensors[each], RunTimeNumber) for each in node.positions()
        ):
            paths.varying.add(site)  # for the real calls, which pass plain numbers here
        elif numbers and self._will_vary(site, numbers):
            paths.varying.add(site)
        is_varying = site in paths.varying and site not in paths.pinned and not self.is_symbolic
        node.varies = bool(numbers) and (is_varying or node.function in _ALWAYS_VARYING)
        if self.rehearsal is not None:
            for position, _ in node.admitted:
                self.rehearsal.on_new_tensor(self.tensors[position])
        try:
            self._feed(node)
        except Exception as error:
            if not node.varies or node.function in _ALWAYS_VARYING or isinstance(error, InternalError):
                raise
            node.varies = False
            paths.pinned.add(site)
            self._feed(node)

        if numbers and not node.varies:
            node.numbers = paths.last_numbers[site] = numbers
        node.counts = (node.first_made + len(node.made), len(self.numbers), len(self.objects))
        ref_at(node.counts[0])
        node.sum_up()
        for position, _ in node.updates:
            if (owner := self.owner_of(position)) is not None:
                owner.is_reusable = False
                owner.give_up_proxies(self.held)
        paths.is_replicated |= node.is_replicated

    def _will_vary(self, site: Any, numbers: list[Any]) -> bool:
        """Another path may have shown it. Its ints tell nothing, since they mostly follow the shapes."""
        if any(type(each) is Contents and len(each) > _MOST_COMPILED_BYTES for each in numbers):
            return not self.is_symbolic
        last = self.paths.last_numbers.get(site, ())
        if len(last) != len(numbers):
            return False
        assert self.novelty is not None
        for old, new in zip(last, numbers, strict=True):
            is_comparable = type(old) is type(new) and (type(new) is not Contents or len(old) == len(new))
            if is_comparable and old != new and (type(new) is not int or self.novelty.is_revision):
                return True
        return False

    def _count_sites(self) -> None:
        new, node = [], self.node
        last = self._path[-1] if self._path else None
        while node is not last and node.parent is not None:
            new.append(node)
            node = node.parent
        self._path += reversed(new)
        self._sites.update((each.line, each.function) for each in new)

    # The recorder

    def names(self) -> Names:
        if self._names is None:
            program, arguments = self.paths.program, self.arguments()
            self._names = Names(
                self.rehearsal.reachable
                if self.rehearsal
                else Reachable(program.modules, program.roots(self.args, self.kwargs)),
                program.modules,
                program.prefixed_optimizers(),
                arguments,
                ArgumentNames(program.signature(len(self.args), self.kwargs)),
            )
            self.paths.reaches_modules = bool(self._names.modules)
        return self._names

    def request(self, is_saved: bool = False) -> Request:
        device = self.paths.device_for(self.arguments().leaves)
        replicas, inlined = self.paths.options.replicas, self.paths.inlined
        return Request(self.names(), replicas, device, self.is_symbolic, is_saved, inlined)

    def _feed(self, *new: Node) -> Tracer:
        """Brings the recorder up to the current node, and on through the new one."""
        self._count_sites()
        while True:
            start, inlined = time.perf_counter(), len(self.paths.inlined)
            try:
                self._tracer = self._tracer or Tracer(self, self.request())
                self._tracer.record([*self._path[self._tracer.count :], *new])
                return self._tracer
            except BaseException as error:
                self._start_recording_over(error, inlined)
            finally:
                self.note_compiling(start)

    def ask(self, job: Callable[[Tracer], Any]) -> Any:
        while True:
            tracer, start, inlined = self._feed(), time.perf_counter(), len(self.paths.inlined)
            try:
                return tracer.ask(job)
            except BaseException as error:
                self._start_recording_over(error, inlined)
            finally:
                self.note_compiling(start)

    def _start_recording_over(self, error: BaseException, inlined: int) -> None:
        """Raises the error, unless it has shown that more than so many Functions must be recorded inline."""
        self.close_tracer()
        if not isinstance(error, CaptureError) or len(self.paths.inlined) == inlined:
            raise error

    def note_compiling(self, start: float) -> None:
        seconds = time.perf_counter() - start
        self.waiting_seconds += seconds
        self.compile_seconds += seconds
        self.paths.tally.compile_seconds += seconds

    def close_tracer(self) -> None:
        if self._tracer is not None:
            tracer, self._tracer = self._tracer, None
            tracer.close()
