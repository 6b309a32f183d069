"""Watches one ordinary call of a function and hands each operator to a builder."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from threading import Lock
from typing import Any, NoReturn

import torch
from torch import Tag, Tensor, nn
from torch.overrides import TorchFunctionMode

from pg_plugins import _torch
from pg_plugins._torch import OpOverload, set_grad_enabled
from pg_plugins.compiler import large
from pg_plugins.compiler.builder import Builder, Unsupported
from pg_plugins.compiler.ir import Step, identity, map_tensors, storage, tensors_in
from pg_plugins.compiler.operators import RANDOM_FILLS, RULES
from pg_plugins.tracing.call_state import SideEffects
from pg_plugins.tracing.errors import FailedCheck, NeedsIsland, Untraceable
from pg_plugins.tracing.observer import unobserved

aten = torch.ops.aten

_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {torch.float32, torch.float64}
_READS_DATA = "Python reads the values of a tensor"
# These hand a tensor's values to Python without running an operator.
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "__repr__", "__format__"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_ONEDNN_SWITCH = Lock()  # The setting is global, so two threads could leave oneDNN off.


class OperatorRecorder(_torch.TorchDispatchMode):
    """Gives each tensor a *value*, which is the builder's name for where a replay keeps it.

    Args:
        watched: The storages that the function may read besides its inputs.
        copies: Whether other code may write to those or to the inputs while the function runs.
        fail: Is called with anything that cannot be replayed, and must raise.
    """

    def __init__(
        self, watched: Collection[int], copies: bool, fail: Callable[[Untraceable], NoReturn]
    ) -> None:
        super().__init__()
        self.builder, self.effects = Builder(), SideEffects()
        self.used: set[int] = set()  # The storages of the inputs and watched tensors that it read.
        self.transcript: list[Any] = []  # Equal for two calls that ran the same operators.
        self.operators = 0
        self._watched, self._copies, self._fail = watched, copies, fail
        self._given: set[int] = set()  # The storages of inputs, and of their values.
        self._values: dict[int, tuple[Tensor, Tensor, int]] = {}  # Tensor, value and version.
        # For each storage, the first tensor that was seen of it, and any others just like that one.
        self._wholes: dict[int, dict[int, Tensor]] = {}
        self._versions: Counter[int] = Counter()  # Counts the writes to each storage.

    def add_input(self, tensor: Tensor, like: Tensor) -> Tensor:
        """Makes `tensor` an input of the replay. It stands in for the real tensor `like`."""
        _require_plain(like)
        value = self.builder.allocate(tensor.shape, tensor.dtype)
        self._given |= {storage(tensor), storage(value)}
        self._bind([tensor], [value])
        return value

    def is_lasting(self, tensor: Tensor) -> bool:
        """Whether its memory is that of an input or a watched tensor, which outlive the call."""
        return storage(tensor) in self._watched or storage(tensor) in self._given

    @contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """A block for the tracer's own work. Its errors go to `fail`."""
        try:
            with _torch.without_function_modes():
                yield
        except Untraceable as failure:
            self._fail(failure)
        except Unsupported as error:
            self._fail(Untraceable(str(error)))
        except Exception as error:  # If it is the function's fault, the eager call raises it.
            self._fail(Untraceable(f"an operator cannot be recorded: {error}"))

    def value(self, tensor: Tensor) -> Tensor:
        """Where a replay keeps `tensor`. Parameters and buffers are read where they live."""
        if id(tensor) not in self._values:
            _require_plain(tensor)
            if storage(tensor) not in self._watched or tensor.grad_fn is not None:
                raise NeedsIsland("it reads a tensor that belongs to no module")
            self.transcript.append(identity(tensor))
            self._bind([tensor], [tensor.detach()])
        _, value, version = self._values[id(tensor)]
        if version != self._versions[storage(tensor)]:
            raise Untraceable("it writes to a tensor through a view")
        if self.is_lasting(value):
            self.used.add(storage(value))
        return value

    @unobserved
    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with self.bookkeeping():
            written = [tensor for tensor in _written_by(op, args) if tensor.numel()]
            self._before(op, args, kwargs, written)
            result = op(*args, **kwargs)
            if op is aten.unsafe_split.Tensor:  # Recurrent cells go on to change each part.
                result = [part.clone() for part in result]
            self.note(op, args, kwargs, result, written)
        return result

    def _before(self, op: OpOverload, args: Any, kwargs: Any, written: list[Tensor]) -> None:
        """Lets an operator run only if whatever it does can be undone."""
        if op.namespace != "aten":
            raise NeedsIsland(f"it calls {op}")
        if list(tensors_in(list(kwargs.values()))) or kwargs.get("generator") is not None:
            raise NeedsIsland(f"it gives {op} an output or a generator")
        for tensor in args[:1] if Tag.inplace_view in op.tags else written:
            self.value(tensor)  # This must happen while it still has its old shape.
        if any(storage(tensor) in self._given for tensor in written):
            raise NeedsIsland("it changes its input in place")
        lasting = [tensor for tensor in written if storage(tensor) in self._watched]
        self.effects.add(lasting, draws=Tag.nondeterministic_seeded in op.tags)
        self.operators += not op.is_view

    def note(
        self, op: OpOverload, args: Any, kwargs: Any, result: Any, written: Sequence[Tensor] = ()
    ) -> None:
        """Hands an operator that has run to the builder."""
        name, results = op.overloadpacket.__name__, list(tensors_in(result))
        for tensor in results:
            _require_plain(tensor)
        if name == "lift_fresh":  # This makes a tensor of Python's numbers.
            self.transcript.append(result.numpy().tobytes())
            values = args
        else:
            values = map_tensors(self.value, args)
        if name == "multinomial":  # It draws in the order in which its argument lies in memory.
            turn = Tensor.detach if torch.empty_like(args[0]).is_contiguous() else Tensor.t
            values = (turn(self.builder.contiguous(turn(values[0]))), *values[1:])
        self.transcript.append(repr((name, map_tensors(Tensor.size, args), kwargs)))

        if written:
            self._note_write(op, values, kwargs, result, written)
        elif op is _torch.item_operator and self._is_branch(values[0]):
            self.transcript.append(result)
            failure = FailedCheck, "a check of its data came out differently"
            self.builder.expect(values[0], result, failure)
        elif results or not all(map(self.builder.is_constant, tensors_in(values))):
            self._bind(results, self._lower(op, values, kwargs, result))

    def _is_branch(self, value: Tensor) -> bool:
        """Whether Python reads a truth value at a point where a replay can still be abandoned."""
        b = self.builder
        return value.dtype == torch.bool and not b.is_constant(value) and b.can_fail_cleanly(value)

    def _note_write(
        self, op: OpOverload, values: Any, kwargs: Any, result: Any, written: Sequence[Tensor]
    ) -> None:
        are_watched = all(storage(tensor) in self._watched for tensor in written)
        if op is aten.native_batch_norm.default and are_watched:
            for tensor in written:
                self.builder.overwrite(self.value(tensor))
            self._bind(result, self._through_torch(op, values, kwargs, result, has_effect=True))
        elif len(written) > 1 or result is not written[0] or not _in_place(op):
            raise Untraceable(f"{op} writes to its arguments")
        elif are_watched:
            self.builder.overwrite(values[0], *self._lower(op, values, kwargs, result))
        else:
            self._note_new_value(result, *self._lower(op, values, kwargs, result))

    def _note_new_value(self, tensor: Tensor, value: Tensor) -> None:
        """A tensor that it is a part of gets a new value too. Other views go out of date."""
        b, wholes = self.builder, [*self._wholes[storage(tensor)].values()]
        is_part = tensor.numel() < (whole := wholes[0]).numel() and tensor.dtype == whole.dtype
        if is_part and whole.nbytes == whole.untyped_storage().nbytes():
            new = b.writable(self.value(whole), like=whole)
            b.assign(new.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), value)
            wholes = [x for x in wholes if identity(x) == identity(whole)]  # `t_` may have run.
        else:
            wholes, new = [], value
        self._versions[storage(tensor)] += 1
        self._bind([tensor, *wholes], [value, *[new] * len(wholes)])

    def _lower(self, op: OpOverload, values: Any, kwargs: Any, result: Any) -> Sequence[Tensor]:
        b, name = self.builder, op.overloadpacket.__name__.removesuffix("_")
        masked = name != "index" or any(t.dtype == torch.bool for t in tensors_in(values[1]))
        sized_by_data = Tag.dynamic_output_shape in op.tags and masked and name != "one_hot"
        if sized_by_data or not list(tensors_in(result)):
            raise Untraceable(_READS_DATA)
        if name.startswith(("as_strided", "resize", "set")):
            raise Untraceable(f"{name} depends on the layout of memory")

        source = name, (*values, *kwargs.values())  # Rules that fuse operators must see options.
        if not kwargs and (value := large.lower(b, op, result, values)) is not None:
            return [value]
        lower = RULES.get(name) or (RANDOM_FILLS.get(name) if _in_place(op) else None)
        if lower and (value := lower(b, result, *values, **kwargs)) is not None:
            value = b.cast(value, result.dtype).expand(result.shape)
            is_unchanged = _in_place(op) and identity(value) == identity(values[0])  # `x *= 1`
            if not (op.is_view or is_unchanged):
                value = b.copy(value) if self._copies and self.is_lasting(value) else value
                b.pass_on(value)
                b.sources.setdefault(identity(value), source)
            return [value]
        if name == "unsafe_split":
            b.pass_on(values[0])
            return values[0].split(*values[1:])
        if op.is_view or Tag.inplace_view in op.tags:
            return list(tensors_in(getattr(aten, name)(*values, **kwargs)))
        random = Tag.nondeterministic_seeded in op.tags
        if not random and all(map(b.is_constant, tensors_in(values))):
            return [b.constant(tensor.detach(), tensor.dtype) for tensor in tensors_in(result)]
        if random and name.endswith("_like"):
            # The draws fill memory in order, so their template must be laid out as it was here.
            values = (b.adopt(torch.empty_like(result)), *values[1:])
        made = self._through_torch(op, values, kwargs, result, has_effect=random)
        b.sources[identity(made[0])] = source
        return made

    def _through_torch(
        self, op: OpOverload, values: Any, kwargs: Any, result: Any, has_effect: bool
    ) -> tuple[Tensor, ...]:
        def in_place(args: Any, out: Tensor) -> None:
            op(out.copy_(args[0]), *args[1:], **kwargs)

        def plain(args: Any, *outs: Tensor) -> None:
            outer_mode = torch.is_grad_enabled()
            set_grad_enabled(grad_mode)  # A context manager would take as long as `op`.
            try:
                results = kernel(*args, **kwargs)
            finally:
                set_grad_enabled(outer_mode)
            for out, made in zip(outs, tensors_in(results), strict=True):
                out.copy_(made)

        # Some kernels, such as the LSTM's, read the grad mode and take dense memory for granted.
        grad_mode, kernel = torch.is_grad_enabled(), _torch.kernel_of(op)
        b, results = self.builder, list(tensors_in(result))
        if large.takes_images(op, values):
            values = map_tensors(partial(large.channels_last, b), values)
            outs = tuple(b.allocate(t.shape, t.dtype, "pixels") for t in results)
        else:
            values = values if has_effect else map_tensors(b.contiguous, values)
            outs = tuple(b.adopt(torch.empty_like(t)) for t in results)
        function = in_place if _in_place(op) else plain
        b.steps.append(Step("call", function, (values,), outs, has_effect))
        return outs

    def _bind(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            wholes = self._wholes.setdefault(storage(tensor), {id(tensor): tensor})
            if identity(tensor) == identity(next(iter(wholes.values()))):
                wholes[id(tensor)] = tensor
            self._values[id(tensor)] = (tensor, value, self._versions[storage(tensor)])


class PythonCallMode(TorchFunctionMode):
    """Sees the calls that matter to a recorder but do not reach it as one operator."""

    def __init__(self, recorder: OperatorRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, lists = getattr(func, "__name__", None), [x for x in args if type(x) in (list, tuple)]
        if name == "__bool__" and args[0].dtype != torch.bool and args[0].numel() == 1:
            args = (args[0] != 0,)  # The recorder would take it for a reading of the number.
        if name in _ESCAPES or (name in _FROM_LISTS and any(True for _ in tensors_in(lists))):
            self._refuse()
        if func is torch.lstm and len(args[0]) == 1:
            # For one step, preparing the fused kernel takes ten times as long as the arithmetic.
            with _ONEDNN_SWITCH, torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return func(*args, **kwargs)
        if func is not torch.nn.functional.one_hot:
            return func(*args, **kwargs)
        # Torch reads the indices to check their range, which a replay does by itself.
        with _torch.without_dispatch_modes():
            result = func(*args, **kwargs)
            self._note_one_hot((*args, *kwargs.values()), result)
        return result

    @unobserved
    def _refuse(self) -> None:
        with self._recorder.bookkeeping():
            raise Untraceable(_READS_DATA)

    @unobserved
    def _note_one_hot(self, args: tuple[Any, ...], result: Tensor) -> None:
        with self._recorder.bookkeeping():
            if args[1:] != result.shape[-1:]:
                raise Untraceable(_READS_DATA)
            self._recorder.note(aten.one_hot.default, args, {}, result)


def _in_place(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    return name.endswith("_") and not name.endswith("__")


def _written_by(op: OpOverload, args: Sequence[Any]) -> list[Tensor]:
    if op is aten.native_batch_norm.default:  # Its schema omits the running statistics.
        return list(tensors_in(args[3:5])) if args[5] else []
    return list(tensors_in([args[n] for n in _written_positions(op) if n < len(args)]))


@cache
def _written_positions(op: OpOverload) -> list[int]:
    formal = [] if Tag.inplace_view in op.tags else _torch.arguments_of(op)
    return [n for n, x in enumerate(formal) if x.alias_info and x.alias_info.is_write]


def _require_plain(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise Untraceable(f"it runs on {tensor.device.type}")
    plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested
    if not plain or tensor.layout != torch.strided or tensor.dtype not in _DTYPES:
        raise Untraceable(f"it uses a {tensor.type()} that NumPy cannot hold")
