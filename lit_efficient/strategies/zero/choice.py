"""Which techniques work under which engine, and so which engine a run gets."""

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lit_efficient.compat import packages
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.sharding import Lockstep
from lit_efficient.core.technique import callbacks_of
from lit_efficient.strategies.zero.deepspeed_engine import DeepSpeedEngine
from lit_efficient.strategies.zero.engine import Engine
from lit_efficient.strategies.zero.fsdp import FsdpEngine
from lit_efficient.strategies.zero.redundancy import RedundancyEngine
from lit_efficient.techniques.batching.scaling import BatchScaling
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.optim.recipes import FUSED

_ONLY_WITH_WHOLE_WEIGHTS: dict[type[Callback], str] = {
    BatchScaling: "tries sizes on each rank alone",
    StochasticWeightAveraging: "averages whole weights",
    WeightAveraging: "averages whole weights",
}


def choose_engine(trainer: Trainer, stage: int, offload: bool, asked: str) -> Engine | None:
    """Return the first engine that can serve the run. Outside ``fit`` there is none, unless weights are sharded."""
    engines: dict[str, type[Engine]] = {"torch": RedundancyEngine if stage == 1 else FsdpEngine}
    if trainer.state.fn != "fit":
        # DeepSpeed shards only with an optimizer, and Lightning gives the ranks unequal numbers of predictions.
        if stage < 3 or trainer.state.fn == "predict":
            return None
    elif asked == "deepspeed":
        engines = {"deepspeed": DeepSpeedEngine}
    elif asked == "auto":  # DeepSpeed offloads the update and leaves the weights on the device, which is faster
        engines = {"deepspeed": DeepSpeedEngine, **engines} if offload else {**engines, "deepspeed": DeepSpeedEngine}
    obstacles = []
    for name, kind in engines.items():
        engine = kind(trainer, stage, offload)
        obstacle = _unsupported_callback(trainer, engine) or engine.obstacle()
        if obstacle is None:
            return engine
        obstacles.append(f"With `engine: {name}`: {obstacle}.")
    raise SettingsError(
        f"ZeroStrategy cannot run stage {stage}{' with offload' * offload}. {' '.join(obstacles)} "
        "Change that, or choose another stage or engine; `stage: 1` with `engine: torch` serves the most."
    )


def _unsupported_callback(trainer: Trainer, engine: Engine) -> str | None:
    if trainer.state.fn != "fit" or not isinstance(engine, Lockstep):
        return None
    callbacks = callbacks_of(trainer)
    for callback in callbacks:
        for kind, reason in _ONLY_WITH_WHOLE_WEIGHTS.items():
            if packages.is_a(callback, kind):
                return f"{type(callback).__name__} {reason}"
    lean = next((each for each in reversed(callbacks) if isinstance(each, LeanOptimizer)), None)  # the last one wins
    if lean is not None and lean.name != FUSED:
        return f"LeanOptimizer's {lean.name!r} needs whole tensors, and only `name: {FUSED}` works on shares"
    return None
