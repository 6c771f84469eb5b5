"""Remembers what a step can change, other than gradients, says what it did change, and puts it back."""

from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric, MetricCollection

from lit_efficient.core import private, sites
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.generators import remember_generators
from lit_efficient.core.variables import Variable, variables_of
from lit_efficient.trials.attributes import Holdings, Place, own_values

# Larger tensors are nearly always constants (masks, tables), and copying them every step would cost too much.
SMALL_TENSOR = 2**16

written_by_steps: WeakKeyDictionary[nn.Module, WeakIdKeyDictionary] = WeakKeyDictionary()
"""For each module: the weights and large tensors that a trial has seen its step write to."""


class Snapshot:
    """The random generators, and the buffers, attributes and metrics of a module or of some of its ``layers``.

    Also its optimizers' settings, its schedulers, the variables that its code names, and what ``others`` hold.
    Cheap enough to take at every step. Of weights and large tensors it copies only ``written_by_steps``.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        layers: Iterable[nn.Module] | None = None,
        *,
        with_written: bool = True,
        others: Iterable[object] = (),
    ) -> None:
        self._module, self._restore_generators = module, remember_generators(device)
        self._layers = list(private.layers_of(module) if layers is None else layers)
        self._holdings = self._find_holdings()
        for other in (*_schedules_of(module), *others):
            self._holdings.add(other)
        self._variables, self._spared = variables_of(self._layers, _neighbours_of(module)), Holdings()
        self._holdings.add_variables(self._variables)
        # `toggle_optimizer` stays in force when a step is stopped halfway.
        by_hand = getattr(module, "automatic_optimization", True) is False
        self._trained = [(weight, weight.requires_grad) for weight in private.weights_of(module)] if by_hand else []
        self._buffers = [(layer, *each) for layer in self._layers for each in private.own_buffers(layer)]
        held = [(self._holdings.places[id(each)], each) for each in self._holdings.tensors]
        held += [((layer, name), each) for layer, name, each in self._buffers if not nn.parameter.is_lazy(each)]
        self._versions = [(place, each, private.version(each)) for place, each in held]
        small = {id(each): each for place, each in held if _is_copied(place, each)}
        written = {id(each): each for each in written_by_steps.get(module, ())} if with_written else {}
        self._copies = {key: (each, each.data, each.detach().clone()) for key, each in (small | written).items()}

    def _find_holdings(self) -> Holdings:
        return Holdings(is_thorough=False, apart_from=[self._module]).add_each(self._layers)

    def restore(self) -> None:
        """Put everything back. Can be called again later."""
        self._restore_generators()
        self._holdings.restore()
        self._spared.restore()
        for weight, is_trained in self._trained:
            weight.requires_grad = is_trained
        with torch.no_grad():
            for layer, name, buffer in self._buffers:
                setattr(layer, name, buffer)
            for tensor, data, values in self._copies.values():
                _write(tensor, data, values)

    def spare_causes_of(self, error: BaseException) -> None:
        """Code that feigns a shortage goes by its own variables, and would feign it for ever if they went back."""
        names = sites.names_behind(error) if is_out_of_memory(error) else set()
        self._spared = Holdings(is_thorough=False).add_variables(each for each in self._variables if each.name in names)

    def keep(self, tensor: Tensor) -> None:
        """A weight or buffer that is about to be written to. Later snapshots copy it too."""
        if id(tensor) not in self._copies:
            written_by_steps.setdefault(self._module, WeakIdKeyDictionary())[tensor] = None
            self._copies[id(tensor)] = tensor, tensor.data, tensor.detach().clone()

    def has_copy(self, tensor: Tensor) -> bool:
        return id(tensor) in self._copies

    def is_current(self) -> bool:
        """Whether it is as good as a new one, apart from the generators."""
        return not self._copies and self._holdings.is_current()

    def changes(self) -> dict[str, Place]:
        """What differs now, by the name that the user knows it by. Bookkeeping does not count."""
        places = [place for place in self._changed_places() if place[1] and not _is_bookkeeping(*place)]
        names = (
            {id(layer): f"self.{name}".rstrip(".") for name, layer in self._module.named_modules()} if places else {}
        )
        return {_name_of(owner, name, names): (owner, name) for owner, name in places}

    def _changed_places(self) -> Iterator[Place]:
        yield from self._holdings.changes()
        yield from ((layer, name) for layer, name, buffer in self._buffers if getattr(layer, name, None) is not buffer)
        for place, tensor, version in self._versions:
            # A write through `.data` shows only in the values, which an accelerator would have to be waited for.
            is_compared = tensor.is_cpu and id(tensor) in self._copies
            if private.version(tensor) != version or (is_compared and not _equal(tensor, self._copies[id(tensor)][2])):
                yield place


class FullSnapshot(Snapshot):
    """Also hooks and data: for trials, which must leave nothing behind.

    The caller has to watch for writes to the tensors in ``uncopied``.
    """

    def __init__(self, module: nn.Module, device: torch.device, others: Iterable[object] = ()) -> None:
        super().__init__(module, device, with_written=False, others=others)
        self.uncopied = self._holdings.tensors

    def _find_holdings(self) -> Holdings:
        return Holdings().add_each(self._layers)

    def changed_buffers(self, written: Iterable[Tensor]) -> dict[str, Tensor]:
        """The buffers of the ``state_dict`` that differ from the snapshot, as they are now."""
        changed: dict[str, Tensor] = {}
        written_ids, names = set(map(id, written)), {layer: name for name, layer in self._module.named_modules()}
        for layer, name, buffer in self._buffers:
            now = getattr(layer, name, None)
            if isinstance(now, Tensor) and private.is_persistent(layer, name) and not nn.parameter.is_lazy(now):
                if id(buffer) in self._copies:
                    has_changed = not _equal(now, self._copies[id(buffer)][2])
                else:
                    has_changed = id(buffer) in written_ids or (now is not buffer and not _equal(now, buffer))
                changed |= {f"{names[layer]}.{name}".lstrip("."): now} if has_changed else {}
        return changed


def lists_of(module: nn.Module) -> dict[str, list[object]]:
    """The lists that a step of ``module`` might append to, by name."""
    return {name: value for name, value in own_values(module) if type(value) is list}


def _is_copied(place: Place, tensor: Tensor) -> bool:
    is_state = isinstance(place[0], Metric) and getattr(*place, None) is tensor
    return type(tensor) is Tensor and (is_state or tensor.numel() <= SMALL_TENSOR)


def _neighbours_of(module: nn.Module) -> list[object]:
    """What a step can reach through its trainer."""
    if (trainer := private.trainer_of(module)) is None:
        return []
    sources = (getattr(trainer.train_dataloader, name, None) for name in ("dataset", "sampler"))
    return [*trainer.callbacks, trainer.datamodule, *sources]


def _schedules_of(module: nn.Module) -> list[object]:
    """A step may set its own learning rate."""
    trainer = private.trainer_of(module)
    if trainer is None:
        return []
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return [*groups, *(config.scheduler for config in trainer.lr_scheduler_configs)]


def _is_bookkeeping(owner: object, name: str) -> bool:
    """What a metric keeps, and a weight that `weight_norm` or pruning derives anew for each call."""
    if any(isinstance(getattr(owner, name + suffix, None), nn.Parameter) for suffix in ("_g", "_orig")):
        return True
    is_state = isinstance(owner, Metric) and (name in owner.metric_state or name == "dist_sync_on_step")
    return is_state or (isinstance(owner, Metric | MetricCollection) and name.startswith("_"))


def _name_of(owner: object, name: str, layers: dict[int, str]) -> str:
    if isinstance(owner, Variable):
        return name
    kind = "the optimizer's settings" if isinstance(owner, dict) else getattr(owner, "__name__", type(owner).__name__)
    return f"{layers.get(id(owner), kind)}.{name}"


def _equal(now: Tensor, before: Tensor) -> bool:
    if now.layout != torch.strided or now.is_meta:
        return True
    if now.shape != before.shape:
        return False
    return torch.equal(now := now.to(before), before) or torch.equal(now.nan_to_num(), before.nan_to_num())


def _write(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if not is_dense or (tensor.is_inference() and not torch.is_inference_mode_enabled()) or 0 in tensor.stride():
        return  # a step cannot have written to it either
    if tensor.shape != data.shape or tensor.data_ptr() != data.data_ptr():
        tensor.data = data
    data.copy_(values)
