import pytest
import torch

WIDE = ("--model.width", "4096", "--optimizer", "AdamW", "--optimizer.lr", "1e-3")
RESUME = ("--ckpt_path", "saved/last.ckpt", "--trainer.max_epochs")


def lean(name):
    return "--trainer.callbacks+=LeanOptimizer", "--trainer.callbacks.name", name


def test_the_top_level_optimizer_is_swapped_and_its_state_converted_or_refused(command):
    command.succeeds("fit", *WIDE)
    command.succeeds("fit", *WIDE, *lean("AdamW_8bit"), *RESUME, "2")
    state = command.last_checkpoint()["optimizer_states"][0]["state"][0]
    assert state["step"] == 4
    assert state.get("__bnb_optimizer_quant_state__", state)["state1"].dtype == torch.uint8
    assert "`name: adamw_8bit`" in command.fails("fit", *WIDE, *lean("adafactor"), *RESUME, "3")
    assert "from AdamW8bit to AdamW" in command.fails("fit", *WIDE, *RESUME, "3")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lean("adam8bit"), "Did you mean 'adamw_8bit'?"),
        (("--trainer.callbacks+=AutoPrecision",), "belongs under `trainer.plugins`"),
        (("--trainer.plugins", "LoRA"), "belongs under `trainer.callbacks`"),
        (("--trainer.plugins", "AutoPrecision", "--trainer.precision", "bf16-mixed"), "`plugins=AutoPrecision`"),
        (("--trainer.plugins", "Float8Precision"), "`emulate: true`"),
    ],
)
def test_mistakes_name_their_fix(command, arguments, message):
    assert message in command.fails("fit", *arguments)
