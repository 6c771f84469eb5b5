"""A short job for each project, written as its own documentation would have it, on made-up data.

A job takes the Trainer's arguments and a number of steps. It trains, and gives its predictions.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def ft_transformer(trainer: dict[str, Any], steps: int) -> np.ndarray:
    from pytorch_tabular import TabularModel
    from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
    from pytorch_tabular.models import FTTransformerConfig

    generator, rows = np.random.default_rng(0), 128 * (steps + 2)
    numbers = {f"number{index}": generator.normal(index, 1 + index, rows) for index in range(6)}
    kinds = {f"kind{index}": generator.integers(5, size=rows).astype(str) for index in range(3)}
    table = pd.DataFrame(numbers | kinds)
    table["target"] = ((table["number0"] > 0) ^ (table["kind0"] < "2")).astype(int)
    own = {"checkpoints": None, "early_stopping": None, "load_best": False, "progress_bar": "none"}
    strategy = {"strategy": trainer["strategy"], "enable_model_summary": False}
    model = TabularModel(
        data_config=DataConfig(target=["target"], continuous_cols=list(numbers), categorical_cols=list(kinds)),
        model_config=FTTransformerConfig(task="classification", num_attn_blocks=3, num_heads=4),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(batch_size=128, max_epochs=1, accelerator="cpu", trainer_kwargs=strategy, **own),
        verbose=False,
    )
    model.fit(table[256:], table[:256], callbacks=trainer["callbacks"])
    return model.predict(table[:256]).filter(like="probability").to_numpy()


def _series(count: int, length: int) -> pd.DataFrame:
    generator, time = np.random.default_rng(0), np.arange(length)
    waves = (5 + index + np.sin(time / (2 + index % 5)) + generator.normal(0, 0.1, length) for index in range(count))
    return pd.concat(
        [pd.DataFrame({"unique_id": str(index), "ds": time, "y": wave}) for index, wave in enumerate(waves)],
        ignore_index=True,
    )


def temporal_fusion_transformer(trainer: dict[str, Any], steps: int) -> np.ndarray:
    from pytorch_forecasting import RMSE, TemporalFusionTransformer, TimeSeriesDataSet

    table = _series(16, 2 * steps + 40)
    training = TimeSeriesDataSet(
        table,
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        min_encoder_length=12,
        max_encoder_length=24,
        max_prediction_length=6,
        static_categoricals=["unique_id"],
        time_varying_unknown_reals=["y"],
        add_relative_time_idx=True,
    )
    last = TimeSeriesDataSet.from_dataset(training, table, predict=True, stop_randomization=True)
    validation = last.to_dataloader(train=False, batch_size=16)
    # With a larger rate or the quantile loss's kinks, any rounding soon grows into another run.
    calm = {"learning_rate": 1e-4, "loss": RMSE(), "optimizer": "adam", "optimizer_params": {"eps": 1e-5}}
    model = TemporalFusionTransformer.from_dataset(training, hidden_size=32, **calm)
    # Even so, in 32 bits a change in the weights' last bit grows to 4% of their movement, in plain Lightning too.
    wide: dict[str, Any] = {"precision": "64-true", **QUIET}
    fitting = Trainer(max_epochs=1, limit_train_batches=steps, gradient_clip_val=0.1, **trainer, **wide)
    fitting.fit(model, training.to_dataloader(batch_size=32), validation)
    return model.predict(validation, trainer_kwargs={"strategy": trainer["strategy"], **wide}).numpy()


def patch_tst(trainer: dict[str, Any], steps: int) -> np.ndarray:
    from neuralforecast import NeuralForecast
    from neuralforecast.models import PatchTST

    sizes = {"h": 12, "input_size": 96, "hidden_size": 64, "n_heads": 4, "windows_batch_size": 128}
    forecast = NeuralForecast([PatchTST(max_steps=steps, **sizes, **trainer, **QUIET)], freq=1)
    forecast.fit(_series(32, 300), val_size=12)
    return forecast.predict()["PatchTST"].to_numpy()


class Diffusion(LightningModule):
    def __init__(self) -> None:
        from diffusers import DDPMScheduler, UNet2DModel

        super().__init__()
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
        self.unet = UNet2DModel(16, block_out_channels=(32, 64), layers_per_block=1, norm_num_groups=8, **blocks)
        self.scheduler = DDPMScheduler()

    def training_step(self, images: torch.Tensor) -> torch.Tensor:
        noise, times = torch.randn_like(images), torch.randint(len(self.scheduler), (len(images),))
        return F.mse_loss(self.unet(self.scheduler.add_noise(images, noise, times), times).sample, noise)

    def predict_step(self, images: torch.Tensor) -> torch.Tensor:
        self.scheduler.set_timesteps(4)
        for time in self.scheduler.timesteps:
            images = self.scheduler.step(self.unet(images, time).sample, time, images).prev_sample
        return images

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


def unet(trainer: dict[str, Any], steps: int) -> np.ndarray:
    model, images = Diffusion(), F.interpolate(torch.randn(8 * steps, 3, 4, 4), 16).tanh()
    fitting = Trainer(max_epochs=1, **trainer, **QUIET)
    fitting.fit(model, DataLoader(images, 8))
    return torch.cat(fitting.predict(model, DataLoader(torch.randn(8, 3, 16, 16), 4))).numpy()


JOBS: dict[str, Callable[[dict[str, Any], int], np.ndarray]] = {
    "pytorch_tabular": ft_transformer,
    "pytorch-forecasting": temporal_fusion_transformer,
    "neuralforecast": patch_tst,
    "diffusers": unet,
}
