"""Notice when a private API that the command leans on moves."""

import inspect
import re
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

import lit_efficient.cli

jsonargparse = pytest.importorskip("jsonargparse")


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_the_private_functions_have_the_signatures_we_call():
    from jsonargparse import _typehints

    assert parameters(_typehints.resolve_class_path_by_name) == ["cls", "name"]
    assert parameters(_typehints.adapt_class_type)[:3] == ["value", "serialize", "instantiate_classes"]
    find = Trainer(logger=False)._checkpoint_connector._parse_ckpt_path
    assert parameters(find) == ["state_fn", "ckpt_path", "model_provided", "model_connected"]


def test_required_settings_can_wait():
    from lit_efficient.cli.internals import parse_unchecked

    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--needed", required=True)
    assert parse_unchecked(parser, [], defaults=False).get("needed") is None


def test_jsonargparse_is_put_back(command):
    from jsonargparse import _typehints

    before = _typehints.resolve_class_path_by_name, _typehints.adapt_class_type
    command.fails("fit", "--model=Missing")
    command.fails("fit", "--trainer.callbacks.mode=sideways")
    assert (_typehints.resolve_class_path_by_name, _typehints.adapt_class_type) == before


def test_only_one_file_uses_private_names():
    private = re.compile(r"(?<!self)\._(?!only_plans|plans_for_ddp)[a-z]|import .*\b_[a-z]")  # those two are our own
    files = Path(lit_efficient.cli.__file__).parent.glob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["internals.py"]
