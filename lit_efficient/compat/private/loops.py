"""Lightning's loops and connectors, and torchmetrics."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from lit_efficient.compat import packages
from lit_efficient.compat.attach import Attachments
from lit_efficient.compat.private.names import find


def settings_of_strategy(strategy: object) -> dict[str, Any]:
    """Its attributes, but for the one that each kind of strategy makes for itself."""
    return {name: value for name, value in vars(strategy).items() if name != "_forward_redirection"}


def prepare_for_ddp(strategy: Any) -> None:
    """The Trainer hands what DDP needs only to a strategy that has these attributes."""
    strategy.cluster_environment, strategy.parallel_devices, strategy.num_nodes = None, None, 1
    strategy._layer_sync = None
    if find("lightning.fabric.utilities.imports", "_IS_INTERACTIVE"):
        strategy._start_method = "fork"


def allow_unused_parameters(strategy: Any, allowed: bool) -> None:
    strategy._ddp_kwargs["find_unused_parameters"] = allowed


def logged_results(trainer: Trainer) -> Any:
    """The running loop's dictionary of what ``self.log`` has accumulated. Its values are metrics."""
    return trainer._results


def batch_index(trainer: Trainer) -> int:
    """The index of the running batch in its epoch; ``training_step`` need not take it."""
    return trainer.fit_loop.epoch_loop.batch_idx


def total_batch_index(trainer: Trainer) -> int:
    """Over all epochs, also those before a resume."""
    return trainer.fit_loop.epoch_loop.total_batch_idx


def optimizer_steps_now(trainer: Trainer) -> bool:
    """Whether the running batch is the last of its accumulation window."""
    return not trainer.fit_loop._should_accumulate()


def training_source(trainer: Trainer) -> Any:
    """Its ``dataloader()`` gives the training loader; its ``instance`` is the module, datamodule or loader."""
    return trainer.fit_loop._data_source


def request_loader(source: Any) -> Any:
    """Ask as Lightning does, so that it can rebuild the loader with a distributed sampler."""
    return find("lightning.pytorch.trainer.connectors.data_connector", "_request_dataloader")(source)


def forget_training_loader(trainer: Trainer) -> None:
    """Make Lightning ask for the loader again, and count its batches anew."""
    trainer.fit_loop._combined_loader = trainer.fit_loop._data_fetcher = None


def keep_samplers(trainer: Trainer, attachments: Attachments) -> None:
    """Stop Lightning from rebuilding loaders with a distributed sampler, until the attachments close."""
    attachments.set(trainer._accelerator_connector, "use_distributed_sampler", False)


def around_fetching(trainer: Trainer, attachments: Attachments, wrapper: Callable[..., Any]) -> None:
    """Send the start of each epoch's iterator, and each fetch of a training batch, to ``wrapper(call, *args)``."""

    def start(on_run_start: Callable[[Any], None], data_fetcher: Any) -> None:
        wrapper(on_run_start, data_fetcher)
        if not isinstance(data_fetcher.iterator, _Wrapped):
            data_fetcher.iterator = _Wrapped(data_fetcher.iterator, wrapper)

    attachments.wrap(trainer.fit_loop.epoch_loop, "on_run_start", start)


class _Wrapped:
    def __init__(self, iterator: Iterator[Any], wrapper: Callable[..., Any]) -> None:
        self._iterator, self._wrapper = iterator, wrapper

    def __next__(self) -> Any:
        return self._wrapper(next, self._iterator)


def around_batches(trainer: Trainer, attachments: Attachments, wrapper: Callable[..., Any]) -> None:
    """Send the forward, backward and update of each training batch, as one call, to ``wrapper(call, *args)``."""
    loop = trainer.fit_loop.epoch_loop
    for optimization in (loop.automatic_optimization, loop.manual_optimization):
        attachments.wrap(optimization, "run", wrapper)


class TrainingClosure:
    """The parts of the closure that Lightning hands to the optimizer: step, ``zero_grad`` and backward."""

    def __init__(self, trainer: Trainer, closure: Any, batch: Any, *arguments: Any) -> None:
        self._trainer, self._zero_grad, self._backward = trainer, closure._zero_grad_fn, closure._backward_fn
        self.batch, self.arguments = batch, arguments

    def step(self, batch: Any) -> Any:
        from lightning.pytorch.trainer.call import _call_strategy_hook

        output = _call_strategy_hook(self._trainer, "training_step", batch, *self.arguments)
        self._trainer.strategy.post_training_step()
        return output

    def zero_grad(self) -> None:
        """Acts once, and only for the first batch of an optimizer step."""
        zero_grad, self._zero_grad = self._zero_grad, None
        if zero_grad is not None:
            zero_grad()

    def backward(self, loss: Tensor) -> None:
        assert self._backward is not None
        self._backward(loss)


def around_closures(trainer: Trainer, attachments: Attachments, run: Callable[[TrainingClosure], Any]) -> None:
    """Have ``run`` do the work of each closure. It returns what ``training_step`` would."""

    from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult

    def make(make_closure: Callable[..., Closure], kwargs: dict[str, Any], *args: Any) -> Closure:
        stock = make_closure(kwargs, *args)
        return stock if stock._backward_fn is None else type(stock)(partial(work, stock, kwargs))

    def work(stock: Closure, kwargs: dict[str, Any]) -> ClosureResult:
        output = run(TrainingClosure(trainer, stock, *kwargs.values()))
        return packages.twin(ClosureResult, trainer).from_training_step_output(output, trainer.accumulate_grad_batches)

    attachments.wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", make)


@contextmanager
def logging_as(module: LightningModule, hook: str) -> Iterator[None]:
    """Inside, ``self.log`` has the defaults and the results of ``hook``."""
    earlier, module._current_fx_name = module._current_fx_name, hook
    try:
        yield
    finally:
        module._current_fx_name = earlier


def has_users_precision_plugin(trainer: Trainer) -> bool:
    """Whether the precision came as a plugin, beside which Lightning refuses ``precision``."""
    return trainer._accelerator_connector._precision_plugin_flag is not None


def logger_step(trainer: Trainer) -> int:
    """The step under which Lightning logs the running batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def peak_flops_of(device: torch.device, dtype: torch.dtype) -> int | None:
    """The figure in Lightning's table of data sheets, if the device is in it."""
    with warnings.catch_warnings(action="ignore"):
        return get_available_flops(device, dtype)


def transferred(trainer: Trainer, batch: Any, loader_index: int = 0) -> Any:
    """A loader's batch as a step gets it: converted, and through the three transfer hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_index)


def hold_step_schedules(trainer: Trainer, attachments: Attachments, should_hold: Callable[[], bool]) -> None:
    """Schedulers with ``interval: step`` stand still after a batch for which ``should_hold()``."""

    def update(update_schedulers: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if interval != "step" or not should_hold():
            update_schedulers(interval, *args, **kwargs)

    attachments.wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", update)


def set_step_value(metric: Metric, value: Any) -> None:
    """Set what Lightning reports for ``metric`` when it is logged on step."""
    metric._forward_cache = value


def compute(metric: Metric, *, across_ranks: bool) -> Any:
    """``metric.compute()``, which by itself would always wait for the other ranks. ``metric`` keeps the choice."""
    for part in metric.modules():
        if isinstance(part, Metric):
            part._to_sync = across_ranks
    return metric.compute()


def before_train_end(trainer: Trainer, attachments: Attachments, action: Callable[[], None]) -> None:
    """Call ``action`` ahead of every ``on_train_end`` hook, until the attachments close."""

    def on_run_end(end: Callable[[], None]) -> None:
        action()
        end()

    attachments.wrap(trainer.fit_loop, "on_run_end", on_run_end)


def around_stock_closures(trainer: Trainer, attachments: Attachments, wrapper: Callable[..., Any]) -> None:
    """Send each run of Lightning's own closure to ``wrapper(closure, batch, clears_gradients)``."""

    def make(make_closure: Callable[..., Any], kwargs: dict[str, Any], *args: Any) -> Any:
        stock = make_closure(kwargs, *args)
        # A twin, since the closure itself would else be part of a cycle, and keep its batch until that is collected.
        own = type(stock)(stock._step_fn, stock._backward_fn, stock._zero_grad_fn)
        stock.closure = partial(wrapper, own.closure, next(iter(kwargs.values())), stock._zero_grad_fn is not None)
        return stock

    attachments.wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", make)
