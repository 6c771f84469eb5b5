"""``ZeroStrategy``, which hands the module to an engine for the length of a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch.optim import Optimizer
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log, report, sharding
from lit_efficient.core.errors import NoEffectWarning, SettingsError, one_of
from lit_efficient.core.report import Applied
from lit_efficient.core.technique import Technique, callbacks_of
from lit_efficient.monitor.callback import EfficiencyMonitor
from lit_efficient.strategies.adaptable import Adaptable, register
from lit_efficient.strategies.zero.choice import choose_engine
from lit_efficient.strategies.zero.engine import Engine, StateDict
from lit_efficient.strategies.zero.lockstep import LockstepEngine
from lit_efficient.strategies.zero.optimizers import weights_of
from lit_efficient.strategies.zero.redundancy import RedundancyEngine

_SHARDED = {1: "optimizer state", 2: "optimizer state and gradients", 3: "optimizer state, gradients and weights"}


class ZeroStrategy(Adaptable, DDPStrategy, sharding.Sharding):
    """Data-parallel training in which each rank keeps only its share of the state.

    A checkpoint is one ordinary file, which resumes on any number of processes. When training ends the module is plain
    and whole again.

    Example::

        Trainer(strategy=ZeroStrategy(stage=3), devices=8)

    Args:
        stage: 1 shards the optimizer's state, 2 also the gradients, and 3 also the weights.
        offload: Keep the sharded state in host memory, and update there.
        engine: ``"torch"``, ``"deepspeed"``, or ``"auto"`` for one that is installed and can serve the run.
    """

    strategy_name = "zero"
    _first_base = DDPStrategy

    def __init__(self, *, stage: int = 2, offload: bool = False, engine: str = "auto") -> None:
        super().__init__(gradient_as_bucket_view=True)
        if type(stage) is not int or stage not in _SHARDED:
            raise SettingsError(f"ZeroStrategy's `stage` must be 1, 2 or 3, not {stage!r}.")
        if not isinstance(offload, bool):
            raise SettingsError(f"ZeroStrategy's `offload` must be true or false, not {offload!r}.")
        self.stage, self.offload = stage, offload
        self.engine = one_of("ZeroStrategy's `engine`", engine, ("auto", "torch", "deepspeed"))
        self._engine: Engine | None = None
        self._is_sharded = False
        self._attachments = Attachments()
        self._trained_at_start: tuple[set[str], int] = (set(), 0)
        self._final_states: dict[Optimizer, StateDict] = {}

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    @override
    def lockstep(self) -> LockstepEngine | None:
        return self._engine if isinstance(self._engine, LockstepEngine) else None

    @override
    def rows(self) -> list[tuple[str, str]]:
        assert self._engine is not None
        place = ", in host memory" if self.offload else ""
        outcome = f"stage {self.stage}, shared out over {self.world_size} rank(s) by {self._engine.name}{place}"
        return [Applied(_SHARDED[self.stage], outcome)]

    @override
    def updater_of(self, optimizer: Optimizer) -> Optimizer:
        return optimizer if self._engine is None or not self._is_sharded else self._engine.updater_of(optimizer)

    @override
    @contextmanager
    def replacing_optimizers(self) -> Iterator[None]:
        assert isinstance(self._engine, RedundancyEngine)
        self._engine.stop()
        yield
        self._engine.start(self.optimizers)

    @override
    def setup_environment(self) -> None:
        self._engine = choose_engine(self._trainer, self.stage, self.offload, self.engine)
        super().setup_environment()

    @override
    def setup(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        if any(sharding.is_shard(weight) or hasattr(weight, "ds_id") for weight in module.parameters()):
            raise SettingsError(
                "The module is sharded already, by its own code or by a run that failed. Give ZeroStrategy a plain one."
            )
        if self.lockstep is None:
            private.allow_unused_parameters(self, not module.automatic_optimization)  # as a GAN needs
            super().setup(trainer)
        else:
            self._set_up_on_host(trainer)
            for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                self._attachments.set(loop, "inference_mode", False)  # engines cannot gather weights in it
        if self._engine is not None:
            self._start(self._engine)
        if trainer.state.fn == "fit":
            self._trained_at_start = self._trained()
            # Hooks such as `on_train_end` save the model, often on one rank, and so need it whole.
            private.before_train_end(trainer, self._attachments, self._stop)
            self._tell(trainer)

    def _set_up_on_host(self, trainer: Trainer) -> None:
        """Set up as DDP does, except that the weights reach the device only as shards."""
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        if trainer.state.fn == "fit" and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if not any(optimizer.param_groups for optimizer in self.optimizers):  # Lightning's placeholder has none
            raise SettingsError(
                "`configure_optimizers` returned no optimizer, so ZeroStrategy has none to shard. Use `strategy: ddp`."
            )
        if self._is_sharded and self._engine is not None:  # made anew, after a search for the batch size
            self._engine.start(self.optimizers)

    def _start(self, engine: Engine) -> None:
        optimizers = self.optimizers if self._trainer.state.fn == "fit" else []
        earlier = [self._earlier_state(optimizer) for optimizer in optimizers]
        for optimizer in optimizers:
            optimizer.state.clear()
            self._final_states.clear()
        engine.start(optimizers)
        self._is_sharded = True
        for optimizer, state in zip(optimizers, earlier, strict=True):
            if state is not None:
                engine.load_state(optimizer, state)

    def _earlier_state(self, optimizer: Optimizer) -> StateDict | None:
        """Adagrad starts with state, and an earlier fit leaves it on rank 0 or spread over the ranks."""
        own = move_data_to_device(optimizer.state_dict(), "cpu")
        merged: dict[int, StateDict] = {}
        for rank in range(self.world_size):
            merged |= self.broadcast({key: state for key, state in own["state"].items() if key not in merged}, rank)
        return {**own, "state": merged} if merged else None

    def _tell(self, trainer: Trainer) -> None:
        if self.offload and self.root_device.type == "cpu":
            log.warn("ZeroStrategy's `offload` has no effect: the model is on the CPU anyway.", NoEffectWarning)
        elif self.world_size == 1 and not self.offload:
            log.warn("ZeroStrategy has no effect on one device, unless `offload` is true.", NoEffectWarning)
        is_watched = any(isinstance(each, EfficiencyMonitor) for each in callbacks_of(trainer))
        if is_watched and self.lockstep is not None and self.root_device.type == "cpu":
            log.warn(f"On a CPU, EfficiencyMonitor's peak memory leaves out the buffers of {self.lockstep.name}.")
        if not any(isinstance(each, Technique) for each in callbacks_of(trainer)):  # else it is part of their table
            report.tell(report.of(self, self.rows()), trainer)

    def _stop(self) -> None:
        engine = self._engine
        if engine is None or not self._is_sharded:
            return
        states = {each: engine.whole_state(each) for each in self.optimizers if self._trainer.state.fn == "fit"}
        engine.stop()
        self._engine, self._is_sharded = None, False
        self._final_states |= states
        if isinstance(engine, LockstepEngine):
            for optimizer, state in states.items():
                optimizer.load_state_dict(state)

    def _run(self, step: Callable[[], Any], *, trains: bool = False) -> Any:
        return step() if self._engine is None else self._engine.run(step, trains=trains)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(partial(super().training_step, *args, **kwargs), trains=True)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(partial(super().validation_step, *args, **kwargs))

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(partial(super().test_step, *args, **kwargs))

    @override
    def on_validation_start(self) -> None:
        trainer = self._trainer
        self._refuse_uneven(trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)

    @override
    def on_test_start(self) -> None:
        self._refuse_uneven(self._trainer.num_test_batches)

    def _refuse_uneven(self, batches: list[int | float]) -> None:
        if self.lockstep is not None and self.lockstep.gathers_in_forward:
            counts: list[Any] = [None] * self.world_size
            dist.all_gather_object(counts, sum(batches))
            if len(set(counts)) > 1:
                raise SettingsError(
                    f"The ranks have {counts} batches to evaluate, but gather the weights together for each one. Give "
                    "them equal numbers, as Lightning's distributed sampler does."
                )

    @override
    def on_validation_end(self) -> None:
        if self._engine is not None:
            self._engine.after_evaluation()

    @override
    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        (names, count), (names_before, count_before) = self._trained(), self._trained_at_start
        if names - names_before or (self.lockstep is not None and (names, count) != (names_before, count_before)):
            raise SettingsError(
                "Parameters were frozen, unfrozen or added to the optimizer during training, but ZeroStrategy shares "
                "them out once, at the start. Train each phase in a `fit` of its own."
            )
        return super().optimizer_step(optimizer, *args, **kwargs)

    def _trained(self) -> tuple[set[str], int]:
        names = {name for name, weight in self._trainer.lightning_module.named_parameters() if weight.requires_grad}
        return names, sum(len(weights_of(optimizer)) for optimizer in self.optimizers)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        with sharding.whole_weights(self._trainer):
            return super().lightning_module_state_dict()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if optimizer in self._final_states or self._engine is None:
            return self._final_states.get(optimizer) or super().optimizer_state(optimizer)
        return self._engine.whole_state(optimizer)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._engine is not None
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self._engine.load_state(optimizer, state)

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._engine, self._is_sharded = None, False  # gathering would wait for ranks that may never come
        if "Expected to have finished reduction" in str(exception):
            exception.add_note("Some parameters get no gradient. Freeze them, or give ZeroStrategy `stage: 2`.")

    @override
    def teardown(self) -> None:
        self._stop()
        self._attachments.close()
        super().teardown()


register(ZeroStrategy, ZeroStrategy.strategy_name, "ZeRO, stage 2")
