import pytest

pytest.importorskip("sklearn")

SHORT = ["--trainer.max_epochs=1", "--trainer.enable_progress_bar=false", "--model.channels=16"]


def test_the_monitor_advises_preloading_which_learns_as_well(fit_config, caplog):
    fit_config("digits", *SHORT, "--trainer.max_steps=8")
    assert "# 1. DataPreloading" in caplog.text

    cured = fit_config("digits", *SHORT, "--config=configs/preloading.yaml")
    assert "the training loader gets" in caplog.text
    assert cured.trainer.callback_metrics["val_accuracy"] > 0.6
