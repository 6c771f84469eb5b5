"""Provides the fake tensors of ``lightning estimate``, which have a shape, take no memory, and are not computed.

To every check of type, device and address they are ordinary CPU tensors, so each technique treats them as in a real
run. Their storage maps an empty file and reads as zeros. The batch stays real, as its masks and labels decide shapes.
"""

import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.sites import Site, users_line

_aten = torch.ops.aten
_MARK = "lit_efficient_is_fake"
# In bytes. Masks and indices are worth computing, and floats are only inside a step.
_LARGEST_UNMAPPED, _LARGEST_REAL_FLOATS, _LARGEST_REAL = 2**14, 2**21, 2**27
_MOST_READS_OF_A_LINE = 20_000
_UNKNOWN = object()
_HOLD = {_aten.all.default, _aten.equal.default, _aten.allclose.default}


def is_fake(tensor: Tensor) -> bool:
    return _is_dense(tensor) and _MARK in vars(tensor.untyped_storage())


class _Form(NamedTuple):
    """Describes a tensor without its values, which is all that it takes to make a fake one."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Form":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def nbytes(self) -> int:
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        return span * self.dtype.itemsize * (0 not in self.shape)


class FakeTensors(private.DispatchMode):
    """Under this mode new weights are fake, and so is any result that comes from a fake tensor or is very large."""

    def __init__(self) -> None:
        super().__init__()
        self._attachments, self._in_step = Attachments(), False
        self._forms: dict[Hashable, Any] = {}
        self._reads: Counter[Site] = Counter()
        self.guessed: dict[Site, None] = {}
        """The user's lines that have branched on a fake value."""

    def __enter__(self) -> "FakeTensors":
        folder = self._attachments.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._file = str(Path(folder, "zeros"))
        hooks = nn.modules.module
        for register in (
            hooks.register_module_parameter_registration_hook,
            hooks.register_module_buffer_registration_hook,
        ):
            self._attachments.enter_context(register(lambda layer, name, tensor: self.take(tensor)))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._attachments.close()

    def take(self, tensor: Tensor | None) -> None:
        """Make a weight or a large buffer fake, in place."""
        if tensor is None or nn.parameter.is_lazy(tensor) or not _is_dense(tensor) or is_fake(tensor):
            return
        if isinstance(tensor, nn.Parameter) or (tensor.is_floating_point() and tensor.nbytes > _LARGEST_REAL_FLOATS):
            with private.without_dispatch_modes():
                tensor.data = self._make(_Form.of(tensor))

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Mark the step, in which large results are fake. Outside it, data of any size is prepared for real."""
        self._reads.clear()
        with Attachments() as attachments:
            attachments.set(self, "_in_step", True)
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.only_changes_form(func):
            return self._reformed(func, args, kwargs)
        given = _tensors((args, kwargs))
        has_fakes = any(map(is_fake, given))
        if func is _aten.empty_like.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return self._make(_Form.of(func(*args, **kwargs | {"device": "meta"})))  # a weight that is about to load
        if not has_fakes and (not all(map(_is_dense, given)) or (given and not self._in_step)):
            return func(*args, **kwargs)
        if func is _aten._local_scalar_dense.default:
            return self._read(args[0]) if has_fakes else func(*args)
        if has_fakes and func in _HOLD:  # as in `assert torch.isfinite(logits).all()`
            return _marked(torch.tensor(True)) if func is _aten.all.default else True
        if has_fakes and private.writes_to_arguments(func):
            return self._written(func, args, kwargs, given)
        if has_fakes and func is _aten.index.Tensor:
            args = args[0], [each for index in args[1] for each in _positions(index)]
        forms = self._results(func, args, kwargs, given)
        if forms is _UNKNOWN and has_fakes and not (_has_real_indices(given) or _is_for_a_metric()):
            raise cannot_run(users_line(sys._getframe()), f"the result of {func} depends on computed values")
        if forms is _UNKNOWN or self._is_worth_computing(forms, given, has_fakes):
            result = func(*args, **kwargs)
            return _marked(result, apart_from=given) if has_fakes else result
        return _mapped(self._make, forms, _Form)

    def _is_worth_computing(self, forms: Any, given: list[Tensor], has_fakes: bool) -> bool:
        made: list[_Form] = []
        _mapped(made.append, forms, _Form)
        if has_fakes:  # indices have to agree with each other, as a router's do
            is_small = all(
                each.nbytes <= _LARGEST_REAL_FLOATS for each in (*made, *map(_Form.of, filter(_is_dense, given)))
            )
            return not made or (is_small and not any(each.dtype.is_floating_point for each in made))
        most = _LARGEST_REAL if not self._in_step else _LARGEST_REAL_FLOATS if given else _LARGEST_UNMAPPED
        return all(each.nbytes <= (most if _holds_values(each.dtype) else _LARGEST_REAL) for each in made)

    def _results(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        """Return the results' forms: ``None`` if sparse or aliasing an operand, ``_UNKNOWN`` if values decide."""
        if not all(map(_is_dense, given)):
            return None
        key = func, repr(_mapped(_Form.of, (args, kwargs), Tensor))
        if key not in self._forms:
            try:
                result, operands = _on_fakes(func, args, kwargs)
            except private.NEEDS_VALUES:
                return _UNKNOWN
            storages = {id(each.untyped_storage()) for each in operands}
            is_new = all(
                each.layout == torch.strided and each.is_cpu and id(each.untyped_storage()) not in storages
                for each in _tensors(result)
            )
            self._forms[key] = _mapped(_Form.of, result, Tensor) if is_new else None
        return self._forms[key]

    def _written(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        targets = private.written_arguments(func, args, kwargs)
        written = _tensors(targets)
        if "out" in kwargs and not written[0].numel():
            (form, *_) = map(_Form.of, _tensors(_on_fakes(func, args, kwargs)[0]))
            written[0].set_(self._make(form))  # type: ignore[call-overload]
        elif all(each.nbytes <= _LARGEST_REAL_FLOATS for each in given if _is_dense(each)) and not any(
            each.is_floating_point() for each in written
        ):
            return _marked(func(*args, **kwargs))
        _marked(written)
        returned = private.returns_of(func)
        if len(returned) > len(targets):  # such as BatchNorm's, with its statistics
            return _mapped(lambda each: self._make(_Form.of(each)), _on_fakes(func, args, kwargs)[0], Tensor)
        return tuple(targets[: len(returned)]) if len(returned) > 1 else targets[0] if returned else None

    def _reformed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is _aten.resize_.default and is_fake(args[0]):
            form = _Form.of(torch.empty(args[1], dtype=args[0].dtype, device="meta"))
            if form.nbytes > args[0].untyped_storage().nbytes():
                return args[0].set_(self._make(form))
        return func(*args, **kwargs)

    def _read(self, scalar: Tensor) -> Any:
        if self._in_step and (site := users_line(sys._getframe(1), only_directly=True)) is not None:
            self._reads[site] += 1
            if self._reads[site] > _MOST_READS_OF_A_LINE:
                raise cannot_run(site, "its loop waits for a computed value")
            if scalar.dtype == torch.bool:
                self.guessed[site] = None
        return scalar.item()

    def _make(self, form: _Form) -> Tensor:
        if form.nbytes > _LARGEST_UNMAPPED:
            storage: Any = torch.UntypedStorage.from_file(self._file, True, form.nbytes)
        else:
            storage = torch.zeros(form.nbytes, dtype=torch.uint8).untyped_storage()
        return _marked(torch.empty(0, dtype=form.dtype).set_(storage, 0, form.shape, form.stride))


def cannot_run(site: Site | None, reason: str) -> SettingsError:
    return SettingsError(
        f"the step cannot run on fake tensors{f' at {site}' if site else ''}: {reason}. "
        "`lightning tune` measures with real ones."
    )


def _on_fakes(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
    """Run an operator on torch's own fake tensors, and return its result and those operands."""
    forms = _mapped(_Form.of, (args, kwargs), Tensor)
    with private.fake_tensor_mode():
        args, kwargs = _mapped(lambda form: torch.empty_strided(*form[:2], dtype=form.dtype), forms, _Form)
        if func.name() == "aten::_grouped_mm":  # the CPU takes any floats, and the fake operator only bf16
            return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype), []
        return func(*args, **kwargs), _tensors((args, kwargs))


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor or isinstance(tensor, nn.Parameter)
    return is_plain and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _holds_values(dtype: torch.dtype) -> bool:
    """Whether a dtype is for floats or quantized floats, as opposed to masks and indices."""
    return dtype.is_floating_point or dtype == torch.uint8


def _has_real_indices(given: list[Tensor]) -> bool:
    """Whether the indices are all real, so that they can decide a shape, as a packed sequence's lengths do."""
    indices = [each for each in given if not each.is_floating_point()]
    return bool(indices) and not any(map(is_fake, indices))


def _is_for_a_metric() -> bool:
    """Whether torchmetrics is calling. Metrics check their inputs' values, and take little memory for any values."""
    return any(
        frame.f_globals.get("__name__", "").startswith("torchmetrics") for frame, _ in traceback.walk_stack(None)
    )


def _positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    is_real_mask = index is not None and index.dtype == torch.bool and index.ndim and not is_fake(index)
    return index.nonzero(as_tuple=True) if index is not None and is_real_mask else (index,)


def _marked(result: Any, apart_from: list[Tensor] | None = None) -> Any:
    shared = {id(each.untyped_storage()) for each in apart_from or () if _is_dense(each)}
    for tensor in filter(_is_dense, _tensors(result)):
        if id(tensor.untyped_storage()) not in shared:
            vars(tensor.untyped_storage())[_MARK] = True
    return result


def _tensors(node: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(found.append, node, Tensor)
    return found


def _mapped(function: Any, node: Any, kind: type) -> Any:
    """Apply ``function`` to each ``kind`` in lists, tuples and dicts. It runs for every operator, so it is simple."""
    if isinstance(node, kind):
        return function(node)
    if isinstance(node, dict):
        return {key: _mapped(function, each, kind) for key, each in node.items()}
    if isinstance(node, list | tuple):
        return (list if isinstance(node, list) else tuple)(_mapped(function, each, kind) for each in node)
    return node
