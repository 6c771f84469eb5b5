"""Which techniques work under which engine, and so which engine a run gets."""

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lit_efficient.batching.callbacks import AveragedAccumulation, MicroBatching
from lit_efficient.batching.scaling import BatchScaling
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.sharding import Lockstep
from lit_efficient.core.technique import Technique, callbacks_of
from lit_efficient.model.attention.callback import FlashAttention
from lit_efficient.model.checkpointing.callback import ActivationCheckpointing
from lit_efficient.model.chunked_loss import ChunkedLoss
from lit_efficient.model.compiling.callback import Compile
from lit_efficient.model.lora.callback import LoRA
from lit_efficient.strategies.zero.deepspeed_engine import DeepSpeedEngine
from lit_efficient.strategies.zero.engine import Engine, Setting
from lit_efficient.strategies.zero.fsdp import FsdpEngine
from lit_efficient.strategies.zero.redundancy import RedundancyEngine

# A technique joins one of these with a scenario in tests/strategies/zero_scenarios.py.
_UNDER_EVERY_ENGINE = (
    MicroBatching,
    AveragedAccumulation,
    ActivationCheckpointing,
    ChunkedLoss,
    FlashAttention,
    Compile,
    LoRA,
)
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
    for callback in callbacks_of(setting.trainer):
        if setting.trainer.state.fn != "fit" and not getattr(callback, "_in_evaluation", False):
            continue
        reason = next((why for kind, why in _ONLY_WITH_WHOLE_WEIGHTS.items() if isinstance(callback, kind)), None)
        if reason is not None and isinstance(engine, Lockstep):
            return f"{type(callback).__name__} {reason}"
        if reason is None and isinstance(callback, Technique) and not isinstance(callback, _UNDER_EVERY_ENGINE):
            return f"{type(callback).__name__} is not known to work with sharded state"
    return None
