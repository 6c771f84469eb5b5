"""Which techniques work under which engine, and so which engine a run gets."""

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lit_efficient.core.errors import SettingsError
from lit_efficient.core.sharding import Lockstep
from lit_efficient.core.technique import callbacks_of
from lit_efficient.strategies.zero.deepspeed_engine import DeepSpeedEngine
from lit_efficient.strategies.zero.engine import Engine, Setting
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


def choose_engine(setting: Setting, asked: str) -> Engine | None:
    """``None`` outside ``fit``, unless the weights themselves are to be sharded."""
    engines: dict[str, type[Engine]] = {"torch": RedundancyEngine if setting.stage == 1 else FsdpEngine}
    if setting.trainer.state.fn != "fit":
        # DeepSpeed shards only with an optimizer, and Lightning gives the ranks unequal numbers of predictions.
        if setting.stage < 3 or setting.trainer.state.fn == "predict":
            return None
    elif asked == "deepspeed":
        engines = {"deepspeed": DeepSpeedEngine}
    elif asked == "auto":  # DeepSpeed offloads the update and leaves the weights on the device, which is faster
        engines = (
            {"deepspeed": DeepSpeedEngine, **engines} if setting.offload else {**engines, "deepspeed": DeepSpeedEngine}
        )
    obstacles = []
    for name, kind in engines.items():
        engine = kind(setting)
        obstacle = _unsupported_callback(setting, engine) or engine.obstacle()
        if obstacle is None:
            return engine
        obstacles.append(f"With `engine: {name}`: {obstacle}.")
    raise SettingsError(
        f"ZeroStrategy cannot run stage {setting.stage}{' with offload' * setting.offload}. {' '.join(obstacles)} "
        "Change that, or choose another stage or engine; `stage: 1` with `engine: torch` serves the most."
    )


def _unsupported_callback(setting: Setting, engine: Engine) -> str | None:
    if setting.trainer.state.fn != "fit" or not isinstance(engine, Lockstep):
        return None
    callbacks = callbacks_of(setting.trainer)
    for callback in callbacks:
        for kind, reason in _ONLY_WITH_WHOLE_WEIGHTS.items():
            if isinstance(callback, kind):
                return f"{type(callback).__name__} {reason}"
    lean = next((each for each in reversed(callbacks) if isinstance(each, LeanOptimizer)), None)  # the last one wins
    if lean is not None and lean.name != FUSED:
        return f"LeanOptimizer's {lean.name!r} needs whole tensors, and only `name: {FUSED}` works on shares"
    return None
