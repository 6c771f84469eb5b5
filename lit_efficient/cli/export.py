"""``export``: a checkpoint's weights or LoRA adapters, as files that need neither Lightning nor this library."""

import argparse
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lit_efficient.cli import checkpoint
from lit_efficient.cli.merging import merged_weights
from lit_efficient.cli.parser import OptionParser
from lit_efficient.core import log
from lit_efficient.core.errors import SettingsError, suggestion
from lit_efficient.core.sizes import show
from lit_efficient.techniques.experts.converting import mixture_of
from lit_efficient.techniques.lora import peft_folder, record

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def run(program: str, subcommand: str, arguments: list[str]) -> None:
    given = _parser(f"{program} {subcommand}").parse_args(arguments)
    output = Path(given.output).expanduser()
    if output.is_symlink() or (output.exists() and not (given.format == "adapter" and _is_empty_folder(output))):
        raise SettingsError(f"output: {output} exists. Choose another path, or remove it.")
    if given.format == "merged" and output.suffix not in _SUFFIXES:
        raise SettingsError(
            f"output: merged weights go to a file that ends in {', '.join(_SUFFIXES)}, not to {output}. For a folder "
            "with the adapters, add `--format adapter`."
        )
    saved = checkpoint.read(given.ckpt_path)
    if record.read(saved) is not None and record.lacks_base(saved):
        saved["state_dict"] = _outline(saved) if given.format == "adapter" else _merged(saved, given.config)
    write = _write_adapters if given.format == "adapter" else _write_weights
    with _appearing_whole(output) as draft:
        what = write(saved, given.submodule, draft)
    size = sum(each.stat().st_size for each in (output.iterdir() if output.is_dir() else [output]))
    print(log.printable(f"Wrote {output} ({show(size)}): {what}"))


def _parser(program: str) -> argparse.ArgumentParser:
    example = "--ckpt_path last.ckpt --output weights.safetensors"
    parser = OptionParser(example, prog=program, description="Write a checkpoint's weights, or only its LoRA adapters.")
    parser.add_argument("--ckpt_path", required=True, help="the checkpoint")
    parser.add_argument("--output", required=True, help="a new .safetensors or .pt file, or for adapters a new folder")
    parser.add_argument(
        "--format",
        choices=("merged", "adapter"),
        default="merged",
        help="merged (the default): all weights, for load_state_dict; adapter: a folder for peft",
    )
    parser.add_argument("--submodule", help="export this part of the LightningModule, such as `model`")
    parser.add_argument(
        "--config", action="append", help="the run's config, to merge a checkpoint that was saved with `save: adapters`"
    )
    return parser


def _merged(saved: dict[str, Any], configs: list[str] | None) -> dict[str, Any]:
    if not configs:
        raise SettingsError(
            "ckpt_path: the checkpoint holds no frozen weights, as LoRA saved it with `save: adapters`. Add the run's "
            "`--config`, which builds them, or `--format adapter`."
        )
    return merged_weights(saved, configs)


def _outline(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the ``state_dict`` with an empty tensor for each frozen one, since peft's files go by all names."""
    names = [*saved[record.KEY]["base"], *(f"{layer}.weight" for layer in saved[record.KEY]["layers"])]
    stored = {key: value for key, value in saved["state_dict"].items() if not isinstance(value, str)}
    return dict.fromkeys(names, torch.empty(0, device="meta")) | stored


def _write_weights(saved: dict[str, Any], submodule: str | None, path: Path) -> str:
    state = _below(submodule or "", saved["state_dict"])
    if path.suffix != ".safetensors":
        torch.save(state, path)
    elif others := [key for key, value in state.items() if not isinstance(value, torch.Tensor) or value.is_sparse]:
        raise SettingsError(f"output: safetensors cannot hold {others[0]}, which is no dense tensor. Use a .pt file.")
    else:
        peft_folder.save_tensors(state, path)
    what = f"the weights, for `{_expression(submodule or '')}.load_state_dict`."
    if mixture_of(state) is not None:
        what += " They have experts, which only a LightningModule with `EfficientMixin` rebuilds when it loads them."
    return what


def _write_adapters(saved: dict[str, Any], submodule: str | None, folder: Path) -> str:
    adapters = record.read(saved)
    if adapters is None:
        raise SettingsError("ckpt_path: the checkpoint has no LoRA adapters. Leave `--format` out for its weights.")
    if mixture_of(saved["state_dict"]) is not None:
        raise SettingsError(
            "ckpt_path: the model has experts, which peft cannot add to the original. Leave `--format` out for its "
            "merged weights."
        )
    root = peft_folder.default_root(adapters) if submodule is None else submodule
    _below(root, saved["state_dict"])
    folder.mkdir()
    peft_folder.write(adapters, saved["state_dict"], root, folder)
    what = f"the adapters, for `peft.PeftModel.from_pretrained({_expression(root)}, folder)` on the original weights."
    if form := adapters["settings"]["quantize"]:
        what += f" They were trained on {form} weights, and give somewhat other outputs on unquantized ones."
    if adapters["attention"]:
        what += (
            " torch's encoder layers skip peft's adapters in evaluation, unless you call "
            "`torch.backends.mha.set_fastpath_enabled(False)`."
        )
    return what


def _below(root: str, state: dict[str, Any]) -> dict[str, Any]:
    if not root:
        return state
    found = OrderedDict((key[len(root) + 1 :], value) for key, value in state.items() if key.startswith(f"{root}."))
    if not found:
        parts = list(dict.fromkeys(key.partition(".")[0] for key in state if "." in key))
        raise SettingsError(
            f"submodule: the module has no {root!r}.{suggestion(root, parts)} It has: {', '.join(parts)}."
        )
    return found


def _expression(root: str) -> str:
    return f"module.{root}" if root else "module"


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


@contextmanager
def _appearing_whole(output: Path) -> Iterator[Path]:
    """Gives a path to write to, which becomes ``output`` only if all goes well."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.resolve().parent, prefix=".export-") as folder:
            yield (draft := Path(folder, f"draft{output.suffix}"))
            draft.replace(output)
    except OSError as error:
        raise SettingsError(f"output: cannot write {output}: {error.strerror or error}.") from None
