import traceback
from pathlib import Path

import pytest

IN_A_FILE = [
    ("trainr: {max_epochs: 1}", "unknown key 'trainr'. Did you mean 'trainer'?"),
    ("trainer: {max_epoch: 1}", "unknown key 'trainer.max_epoch'. Did you mean 'max_epochs'?"),
    ("max_epochs: 1", "Did you mean 'trainer.max_epochs'?"),
    ("model: {init_args: {widht: 1}}", "model: unknown key 'widht'. Did you mean 'width'?"),
    ("model: {class_path: project.Net, init_arg: {lr: 1}}", "Did you mean 'init_args'?"),
    ("model: {init_args: {width: wide}}", "model.width: Expected an int. Got value: wide"),
    ("trainer: {max_epochs: many}", "trainer.max_epochs: Expected"),
    ("trainer: {precision: 17}", "bf16-mixed"),
    ("trainer: {precision: bf16-mixd}", "Did you mean 'bf16-mixed'?"),
    ("model: {class_path: project.Net, lr: 1}", "go under `init_args:`"),
    ("model: project.Nett", "Did you mean 'Net'?"),
    ("model: projet.Net", "Did you mean 'project'?"),
    ("model: Unimported", "module.ClassName"),
    ("model: project.Data", "LightningModule"),
    ("trainer: {callbacks+: [MicroBaching]}", "Did you mean 'MicroBatching'?"),
    ("trainer: {callbacks+: [{class_path: EarlyStopping, init_args: {patiense: 1}}]}", "Did you mean 'patience'?"),
    ("trainer: {callbacks+: [{class_path: EarlyStopping, init_args: {patience: x}}]}", "trainer.callbacks.patience"),
    ("trainer: {strategy: {class_path: DDPStrategi}}", "Did you mean 'DDPStrategy'?"),
    ("optimizer: AdamV", "Did you mean 'Adam"),
    ("trainer:\n\tmax_epochs: 1", "line 2: indented with a tab"),
    ("trainer:\n\xa0\xa0max_epochs: 1", "line 2: a no-break space"),
    ("trainer:\n  callbacks:\n    - class_path:\xa0Compile", "line 3: a no-break space"),
    ("trainer: {max_epochs:\xa01}", "line 1: a no-break space"),
    ("```yaml\ntrainer: {}\n```", "line 1: a Markdown fence"),
    ("trainer:\n  max_epochs: [1\n  devices: 1", "line 3: not valid YAML"),
    ("trainer: {}\nmodel: {}\ntrainer: {}", "line 3: the key 'trainer' is already set on line 1"),
    ("trainer: {}\n---\nmodel: {}", "line 3: a second YAML document"),
    ("- trainer", "expected `key: value`"),
    ("1: 2", "1"),
    ("config: wrong.yaml", "includes itself"),
    ("trainer: !!python/name:os.getcwd ''", "python/name"),
    ("trainer: {max_epochs: 0x_}", "'0x_' is no valid int"),
    ("trainer: {max_epochs: '0x_'}", "trainer.max_epochs: Expected"),
    *((f"trainer: {{max_epochs: !!{tag} x}}", f"'x' is no valid {tag}") for tag in ("int", "bool", "timestamp")),
    pytest.param("trainer: {max_epochs: " + "9" * 5000 + "}", "no valid int", id="long"),
    pytest.param("a: " + "[" * 100, "limit of 32 levels", id="deep"),
    pytest.param("#" * 2_000_000, "limit of 1 MiB", id="large"),
]
IN_FLAGS = [
    (["--config=base.yml"], "base.yml does not exist. Did you mean 'base.yaml'?"),
    (["--config=."], "config"),
    (["--trainer.max_epoch=1"], "Did you mean 'max_epochs'?"),
    (["--trainer.max_epochs=0x_"], "trainer.max_epochs: Expected"),
    (["--trainer.max_epochs=!!bool x"], "trainer.max_epochs: Expected"),
    (["--trainer.devices=[!!int '']"], "trainer: "),
    (["--config={trainer: {max_epochs: 0x_}}"], "config"),
    (["--model.widht=1"], "Did you mean 'width'?"),
    (["--model=project.Composed"], "required"),
    (["--trainer.strategy=efficent"], "Did you mean 'efficient'?"),
    (["--trainer.strategy=zzz"], "invalid strategy name"),
    (["--trainer.accelerator=abacus"], "trainer: You selected an invalid accelerator"),
    (["--trainer.callbacks+=MicroBatching", "--trainer.callbacks.size=0"], "MicroBatching's `size` must be"),
    (["--trainer.callbacks.mode=sideways"], "ModelCheckpoint: `mode` can be"),
    (["--trainer.callbacks.monitor=missing"], "could not find the monitored key"),
    (["--optimizer=SGD", "--optimizer.lr=-1"], "optimizer: Invalid learning rate"),
    (["--lr_scheduler=StepLR", "--lr_scheduler.step_size=1"], "needs a top-level `optimizer:`"),
    (["--config={trainer: 3}"], "trainer: expected `key: value`"),
    (["--trainer.val_check_interval=1000"], "`val_check_interval` (1000) must be"),
    (["--seed_everything=-1"], "seed_everything"),
    (["--ckpt_path=nowhere.ckpt"], "nowhere.ckpt does not exist"),
    (["--ckpt_path=base.yaml"], "not a checkpoint"),
    (["--ckpt_path=best"], "Give the file's path"),
    (["--ckpt_path=."], "folder"),
    (["base.yaml"], "base.yaml"),
]


@pytest.mark.parametrize(("text", "expected"), IN_A_FILE)
def test_a_mistake_in_a_file_names_the_file_and_the_cause(command, text, expected):
    Path("wrong.yaml").write_text(text, encoding="utf-8")
    message = command.fails("fit", "--config=wrong.yaml")
    assert "wrong.yaml: " in message
    assert expected in message


@pytest.mark.parametrize(("flags", "expected"), IN_FLAGS, ids=[flags[-1] for flags, _ in IN_FLAGS])
def test_a_mistake_in_flags_names_the_cause(command, flags, expected):
    assert expected in command.fails("fit", *flags)


def test_text_that_looks_like_a_broken_number_stays_text(command):
    command.succeeds("fit", "--model.label=0x_", "--trainer.callbacks.filename=0x_")
    assert Path("saved/0x_.ckpt").exists()


def test_a_missing_model_is_named(command):
    result = command("fit")
    assert result.code == 2
    assert "required: model" in result.err


def test_the_users_text_stays_text(command):
    message = command.fails("fit", "--model.width=\x1b[2J[bold]é")
    assert r"\x1b[2J[bold]é" in message


@pytest.mark.parametrize(
    ("source", "error"),
    [("import not_installed", ModuleNotFoundError), ("{}['key']", KeyError), ("int('x')", ValueError)],
)
@pytest.mark.parametrize("flag", ["--model", "--trainer.callbacks+"])
def test_an_error_while_importing_the_users_module_keeps_its_traceback(command, flag, source, error):
    Path("broken.py").write_text(source)
    with pytest.raises(error) as raised:
        command.succeeds("fit", f"{flag}=broken.Thing")
    assert traceback.extract_tb(raised.tb)[-1].filename.endswith("broken.py")


def test_an_error_in_the_users_constructor_keeps_its_traceback(command):
    with pytest.raises(ValueError, match=r"^a bug in the user's callback") as raised:
        command.succeeds("fit", "--trainer.callbacks+=project.Note", "--trainer.callbacks.text=crash")
    assert traceback.extract_tb(raised.tb)[-1].filename.endswith("project.py")


def test_an_error_in_the_users_hook_keeps_its_traceback(command):
    with pytest.raises(ValueError, match="Invalid learning rate"):
        command.succeeds("fit", "--model.lr=-1")
