"""Lets a module build its pretrained model without reading the weights."""

import importlib.util
import os
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from lit_efficient.compat.attach import Attachments

_OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_OF_THE_DEVICE = ("device_map", "max_memory", "offload_folder")


def skip_weights(attachments: Attachments) -> None:
    attachments.wrap(torch, "load", _mapped)
    if importlib.util.find_spec("transformers") is not None:
        from transformers import PreTrainedModel, logging

        original = vars(PreTrainedModel)["from_pretrained"]

        def from_pretrained(kind: Any, *args: Any, **kwargs: Any) -> Any:
            with Attachments() as quiet:  # it would list every weight as missing
                quiet.callback(logging.set_verbosity, logging.get_verbosity())
                logging.set_verbosity_error()
                if logging.is_progress_bar_enabled():
                    quiet.callback(logging.enable_progress_bar)
                    logging.disable_progress_bar()
                return _from_config(original.__func__, kind, *args, **kwargs)

        attachments.callback(setattr, PreTrainedModel, "from_pretrained", original)
        PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[method-assign, assignment]


def _mapped(load: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    can_map = isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f)
    return load(f, *args, **kwargs | ({"mmap": True} if can_map else {}))


def _from_config(
    load: Callable[..., Any],
    kind: Any,
    pretrained_model_name_or_path: Any,
    *args: Any,
    config: Any = None,
    **kwargs: Any,
) -> Any:
    hub = {name: kwargs.pop(name) for name in _OF_THE_HUB if name in kwargs}
    kwargs = {name: value for name, value in kwargs.items() if name not in _OF_THE_DEVICE}
    if "flash" in str(kwargs.get("attn_implementation")):  # needs a GPU, and takes as much
        kwargs["attn_implementation"] = "sdpa"
    if not hasattr(config, "to_dict"):
        source = config or pretrained_model_name_or_path
        config, kwargs = kind.config_class.from_pretrained(source, return_unused_kwargs=True, **hub, **kwargs)
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    dtype = (config.dtype or torch.float32) if dtype == "auto" else dtype
    return load(kind, None, *args, **kwargs | {"config": config, "state_dict": {}, "dtype": dtype})
