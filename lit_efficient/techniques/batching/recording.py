"""This module holds back what micro-batches log, return and feed to metrics, and passes it on once for the batch.

A ``Recording`` stands in front of ``self.log`` and of the module's torchmetrics while a batch runs. It keeps each value
under a ``Key``, and ``join_rules`` says how the values under one key become the whole batch's.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lit_efficient.compat.attach import Attachments
from lit_efficient.core import tree
from lit_efficient.core.devices import Number, as_number
from lit_efficient.techniques.batching.join_rules import JoinRules
from lit_efficient.techniques.batching.joining import Part
from lit_efficient.techniques.batching.layout import MicroBatch
from lit_efficient.techniques.batching.metrics import AnyMetric, Metrics, adds_up
from lit_efficient.techniques.batching.weighting import ByDenominator, BySamples, Weights

OUTPUT = "output"
"""The name under which an evaluation step's result is recorded."""

# An update with up to this much for the whole batch is held back, and made once. That is exact for any metric.
_MOST_HELD_BYTES = 2**20


class Key(NamedTuple):
    """A key names one value of a step. ``call`` numbers the calls that one micro-batch makes with the same name."""

    kind: Literal["logged", "returned", "metric"]
    name: str
    call: int = 0
    detail: Hashable = None

    def __str__(self) -> str:
        is_plain = self.kind == "metric" or self[2:] in ((0, None), (0, (self.name,)))
        return f"{self.kind} {self.name!r}" + ("" if is_plain else f" {self[2:]}")


@dataclass(frozen=True)
class _MetricResult:
    """This stands for what a metric's ``forward`` returned. The whole batch's result takes its place at the end."""

    key: Key
    path: tree.Path


@contextmanager
def record(metrics: Metrics, rows: int, *, split: bool) -> Iterator["Recording"]:
    """Record a batch of so many ``rows``. Unless it is ``split``, only metrics with ``dist_sync_on_step`` are held."""
    recording, module = Recording(metrics, rows), metrics.module
    watched = metrics.find(only_synced=not split) if split or module.trainer.world_size > 1 else {}
    with Attachments() as attachments:
        attachments.wrap(module, "log", recording.hold_log)
        for name, metric in watched.items():
            if isinstance(metric, Metric):  # ranks have different numbers of micro-batches
                attachments.set(metric, "dist_sync_on_step", False)
            for method in ("forward", "update"):
                attachments.wrap(metric, method, partial(recording.watch_metric, name, method))
            for method in ("compute", "reset") if split else ():
                attachments.wrap(metric, method, partial(recording.watch_reading, name))
        yield recording


class Recording:
    """A recording collects what the micro-batches of one batch give, until ``pass_on`` hands it to Lightning."""

    def __init__(self, metrics: Metrics, rows: int) -> None:
        self.parts: dict[Key, list[Part]] = {}
        self.reductions: dict[Key, str | None] = {}
        """The ``reduce_fx`` of each logged value."""
        self.doubt: str | None = None
        """Why the metrics would not end up as after one call of the step."""
        self._metrics, self._batch_rows, self._rows = metrics, rows, range(rows)
        self._log_calls: dict[Key, Callable[..., None]] = {}
        self._held_updates: dict[Key, tuple[str, Any]] = {}
        self._large_updates: dict[Key, AnyMetric | None] = {}
        """These go to the metric at once. Those by ``forward`` also go to a copy, which gives the batch's value."""
        self._output: Any = None
        self._inside_metric = False
        self._values: dict[Key, Any] = {}
        self._calls: Counter[tuple[str, str]] = Counter()
        self._metric_results: dict[int, tuple[Tensor, _MetricResult]] = {}

    def begin_micro_batch(self, rows: range) -> None:
        self._rows = rows

    def end_micro_batch(self, weights: Weights) -> None:
        for key, value in self._values.items():
            self.parts.setdefault(key, []).append(Part(value, self._rows, weights))
        self._values, self._calls, self._metric_results = {}, Counter(), {}

    def hold_log(self, log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        key = self._next_key("logged", name)
        self._hold(key, value)
        if kwargs.get("batch_size") is not None:
            self._hold(key._replace(detail="batch_size"), kwargs.pop("batch_size"))
        self._log_calls[key] = lambda joined, **batch_size: log(name, joined, *args, **(kwargs | batch_size))
        reduction = kwargs.get("reduce_fx")
        self.reductions[key] = reduction.lower() if isinstance(reduction, str) else getattr(reduction, "__name__", None)

    def watch_reading(self, name: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._inside_metric:
            self.doubt = self.doubt or f"it reads or resets the metric {name}"
        return call(*args, **kwargs)

    def watch_metric(self, name: str, method: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inside_metric:  # `forward` calls `update`, and a collection its members
            return call(*args, **kwargs)
        key = self._next_key("metric", name)
        given = tree.leaves((args, kwargs), lambda node: isinstance(node, list))
        size = sum(each.nbytes for each in given.values() if isinstance(each, Tensor))
        is_small = size * self._batch_rows <= _MOST_HELD_BYTES * len(self._rows)
        self._inside_metric = True
        try:
            if key in self._held_updates or (is_small and key not in self._large_updates):
                self._held_updates[key] = method, tree.replace((args, kwargs), dict.fromkeys(given))
                for path, value in given.items():
                    self._hold(key._replace(detail=path), value)
                result = self._metrics.spare(name, key.call)(*args, **kwargs) if method == "forward" else None
            else:
                result = call(*args, **kwargs)
                if key not in self._large_updates:
                    self._large_updates[key] = self._metrics.spare(name, key.call) if method == "forward" else None
                    self.doubt = self.doubt or (None if adds_up(self._metrics[name]) else f"{key} may not add up")
                if (copy := self._large_updates[key]) is not None:
                    copy.update(*args, **kwargs)
        finally:
            self._inside_metric = False
        for path, leaf in tree.leaves(result).items():
            if isinstance(leaf, Tensor):
                self._metric_results[id(leaf)] = leaf, _MetricResult(key, path)
        return result

    def hold_output(self, output: Any) -> None:
        """Keep what a step returned beside its loss."""
        if not isinstance(output, Mapping):
            return
        extras = {name: value for name, value in output.items() if name != "loss"}
        leaves = tree.leaves(extras, lambda node: isinstance(node, list) and not _holds_fields(node, len(self._rows)))
        for path, leaf in leaves.items():
            self._hold(Key("returned", str(path[0]), detail=path), leaf)
        self._output = tree.replace(extras, dict.fromkeys(leaves)) | (self._output or {})

    def joinable(self) -> dict[Key, list[Part]]:
        """Return the recorded values apart from metrics and their results, which the metrics themselves join."""
        return {key: each for key, each in self.parts.items() if not isinstance(each[0].value, _MetricResult | Metric)}

    def pass_on(self, rules: JoinRules) -> dict[str, Any] | None:
        """Update the metrics and log, once. Returns what the step returned beside its loss, if that was a mapping."""
        joined = {
            key: parts[0].value if len(parts) == 1 else rules.join(key, parts, self.reductions.get(key))
            for key, parts in self.joinable().items()
        }
        results: dict[Key, Any] = {}
        for key, (method, form) in self._held_updates.items():
            given: Any = {each.detail: value for each, value in joined.items() if each._replace(detail=None) == key}
            (args, kwargs), metric = tree.replace(form, given), self._metrics[key.name]
            results[key] = (metric if method == "forward" else metric.update)(*args, **kwargs)
        for key, copy in self._large_updates.items():
            results[key] = None if copy is None else self._metrics.step_value(key.name, copy)
        for key in self.parts.keys() - joined.keys():
            value = self.parts[key][0].value
            joined[key] = tree.get(results[value.key], value.path) if isinstance(value, _MetricResult) else value
        for key, log in self._log_calls.items():
            batch_size = joined.get(key._replace(detail="batch_size"))
            log(joined[key], **({} if batch_size is None else {"batch_size": batch_size}))
        returned: Any = {key.detail: value for key, value in joined.items() if key.kind == "returned"}
        return None if self._output is None else tree.replace(self._output, returned)

    def _next_key(self, kind: Literal["logged", "metric"], name: str) -> Key:
        self._calls[kind, name] += 1
        return Key(kind, name, self._calls[kind, name] - 1)

    def _hold(self, key: Key, value: Any) -> None:
        if key.kind != "metric" and id(value) in self._metric_results:
            value = self._metric_results[id(value)][1]
        elif isinstance(value, Tensor):
            # The step may go on to change a logged value in place, as in `loss += penalty`.
            value = value.detach() if key.kind == "returned" else value.detach().clone()
            value = value.reshape(()) if key.kind == "logged" and value.numel() == 1 else value
        elif isinstance(value, list):
            value = [item.detach() if isinstance(item, Tensor) else item for item in value]
        self._values[key] = value


def _holds_fields(items: list[Any], rows: int) -> bool:
    """Whether each item has all the rows, as opposed to the list having one item for each row."""
    return len(items) not in (0, rows) and all(isinstance(each, Tensor) and each.shape[:1] == (rows,) for each in items)


def evaluate(step: Callable[[Any], Any], micro_batch: MicroBatch, recording: Recording) -> Weights:
    """Record an evaluation step's output. Gives its weights: what each cross-entropy counts, and its rows."""
    with _LabelCounter() as counter:
        output = step(micro_batch.batch)
    recording.hold_output({OUTPUT: output})
    weights: Weights = {ByDenominator(at): count for at, count in enumerate(counter.counts)}
    weights[BySamples()] = float(len(micro_batch.rows))
    return {None: next(iter(weights.values())), **weights}


class _LabelCounter(TorchFunctionMode):
    """This mode notes what each cross-entropy averages over. Without gradients there is no graph to read that from."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[Number] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            target = args[1] if len(args) > 1 else kwargs["target"]
            class_weights: Tensor | None = args[2] if len(args) > 2 else kwargs.get("weight")
            if not target.is_floating_point():
                counted = target != kwargs.get("ignore_index", -100)
                shares = counted if class_weights is None else class_weights[target * counted] * counted
                self.counts.append(as_number(shares.sum()))
        return func(*args, **kwargs)
