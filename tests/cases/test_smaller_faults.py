"""Small things that users have run into, each through the public names."""

import subprocess
import sys
from pkgutil import resolve_name

import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning.fabric import Fabric
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.utils import parametrizations

import lit_efficient
from lit_efficient import (
    ActivationCheckpointing,
    ChunkedLoss,
    EfficientStrategy,
    GradientCaching,
    MemoryLimitError,
    NoEffectWarning,
    SettingsError,
)
from tests.cases.models import GPT, WIDTH, Wide, class_loss, classifier, cross_entropy, tables, texts, token_loss
from tests.cases.runs import MIB, QUIET, Stepping, assert_same, run, same_as_plain


def advice(step=class_loss, limit=None, **options):
    with pytest.raises(MemoryLimitError) as caught:
        run(lambda: Stepping(classifier(), step), tables(1), strategy=EfficientStrategy(memory_limit=limit), **options)
    return str(caught.value)


def short_of_memory(module, batch):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("stage", ["predict", "validate"])
@pytest.mark.parametrize("how", [{"limit": 2**17}, {"step": short_of_memory}], ids=["limit", "shortage"])
def test_evaluation_is_advised_nothing_that_only_training_has(stage, how):
    text = advice(stage=stage, **how)
    assert not [word for word in ("Checkpointing", "allow", "backward", "accumulate", "estimate") if word in text]
    assert "`precision: bf16-true`" in text


def test_a_real_shortage_is_advised_nothing_that_is_on_already():
    text = advice(short_of_memory)
    assert not [word for word in ("heckpointing", "ChunkedLoss", "memory_limit", "8bit", "KiB less") if word in text]
    assert "MicroBatching" in text


def cooled_in_place(module, batch):
    logits = module.net(batch["input_ids"])
    logits.div_(0.7)
    return cross_entropy(logits, batch)


def distilled_from_more_classes(module, batch):
    with torch.no_grad():
        known = module.teacher(batch["input_ids"])[..., :4000]
    return F.kl_div(module.net(batch["input_ids"]).log_softmax(-1), known.softmax(-1), reduction="batchmean") / 64


@pytest.mark.parametrize("step", [cooled_in_place, distilled_from_more_classes])
def test_logits_that_are_changed_in_place_or_cut_never_exist(step):
    def make():
        return Stepping(GPT(vocabulary=4000), step, teacher=GPT(vocabulary=4096).requires_grad_(False))

    batches = texts(2, lengths=[64] * 8, vocabulary=4000)
    found, _ = same_as_plain(make, batches, added=[ChunkedLoss(chunk_tokens=32)], metered=True)
    assert found.peak < 4 * 8 * 64 * 4000


def test_a_teachers_logits_that_exist_in_full_are_reported(caplog):
    def step(module, batch):
        module.teacher(batch["input_ids"])[..., :40].sort()
        return token_loss(module, batch)

    run(lambda: Stepping(GPT(), step, teacher=GPT().requires_grad_(False)), texts(1), ChunkedLoss())
    assert "teacher.head: needed in full, for `sort`" in caplog.text


class Pooling(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.edit, self.embedding = edit, nn.Embedding(61, WIDTH)
        self.blocks = nn.Sequential(Wide(nn.GELU), Wide(nn.GELU))

    def forward(self, tokens, mask):
        hidden = self.blocks(self.embedding(tokens))
        self.edit(mask)
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@pytest.mark.parametrize("strategy", ["auto", "efficient"])
@pytest.mark.parametrize(
    "edit",
    [lambda mask: mask[:, :2].zero_(), lambda mask: mask.add_(1), lambda mask: mask[:, 2:].clamp_(max=1)],
    ids=["a prompt is left out", "twice is not once", "no value changes"],
)
def test_slices_of_an_encoder_that_edits_its_mask(edit, strategy, caplog):
    def step(module, batch):
        vectors = module.net(batch["input_ids"], batch["attention_mask"])
        module.log("counted", batch["attention_mask"].float().sum())
        return F.cross_entropy(vectors @ vectors.flip(1).T, torch.arange(len(vectors)))

    make = lambda: Stepping(Pooling(edit), step)  # noqa: E731
    assert_same(run(make, texts(2), GradientCaching(size=2), strategy=strategy), run(make, texts(2)))
    assert "8 rows in slices of 2" in caplog.text


@pytest.mark.parametrize(
    "normed",
    [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm, nn.utils.spectral_norm],
    ids=["weight", "spectral", "weight by hook", "spectral by hook"],
)
def test_blocks_whose_weights_are_normed_are_checkpointed(normed, caplog):
    def make():
        blocks = (nn.Sequential(normed(nn.Linear(6, 6)), nn.GELU(), nn.Tanh()) for _ in range(3))
        return Stepping(nn.Sequential(*blocks, nn.Linear(6, 4)), class_loss)

    same_as_plain(make, tables(2, 8), added=[ActivationCheckpointing(policy="full")])
    assert "ActivationCheckpointing: full" in caplog.text


def test_the_plan_keeps_what_the_strategy_excludes(tmp_path, caplog):
    make, batches = lambda: Stepping(classifier(), class_loss), tables(2)
    strategy = EfficientStrategy(memory_limit=2 * MIB, exclude=["GradientCaching", "ActivationCheckpointing"])
    run(make, tables(1, 8), strategy=strategy, logger=CSVLogger(tmp_path))
    entries = yaml.safe_load(next(tmp_path.rglob("plan.yaml")).read_text())["trainer"]["callbacks+"]
    planned = [resolve_name(each["class_path"])(**each.get("init_args", {})) for each in entries]
    with pytest.raises(MemoryLimitError):
        run(make, batches, *planned)
    run(make, batches, *(each for each in planned if not isinstance(each, GradientCaching)))
    assert "rows in slices" in caplog.text


def test_onednns_shortage_is_survived():
    failures = iter([RuntimeError("could not create a primitive")])

    def step(module, batch):
        for failure in failures:
            raise failure
        return class_loss(module, batch)

    found = run(lambda: Stepping(classifier(), step), tables(2, 8), strategy="efficient")
    assert_same(found, run(lambda: Stepping(classifier(), step), tables(2, 8)))


@pytest.mark.parametrize("name", ["ActivationCheckpointing", "EfficiencyMonitor", "LoRA", "MicroBatching"])
def test_fabric_is_told_that_it_is_not_served(name):
    with pytest.raises(SettingsError, match=f"{name} needs Lightning's Trainer"):
        Fabric(accelerator="cpu", callbacks=[getattr(lit_efficient, name)()]).setup(nn.Linear(1, 1))


WITHOUT_PRIVATE_NAMES = """
import jsonargparse, lightning.pytorch, pytorch_lightning, torch
from lightning.fabric.utilities import imports
from lightning.pytorch.trainer import call, connectors
from torch.utils import _python_dispatch

del torch._C._dynamo.eval_frame._FrameAction, torch.utils.data._utils.fetch._MapDatasetFetcher
del _python_dispatch._disable_current_modes, torch._subclasses.fake_tensor.UnsupportedOperatorException
del imports._IS_INTERACTIVE, call._call_strategy_hook, connectors.data_connector._DataLoaderSource
del connectors.data_connector._request_dataloader, jsonargparse._loaders_dumpers.get_yaml_default_loader
import lit_efficient.cli.internals
"""


def test_the_package_imports_without_private_names():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True, timeout=120)


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        ("torch._C._dispatch_tls_local_include_set", "SequencePacking, ChunkedLoss", "LeanOptimizer"),
        ("torch._C._get_sdp_priority_order", "ActivationCheckpointing, GradientCaching", "SequencePacking"),
        ("torch._C._dynamo.eval_frame._set_lru_cache", "Compile", "SequencePacking"),
    ],
)
def test_a_missing_private_name_costs_only_its_techniques(name, off, on, monkeypatch, caplog):
    monkeypatch.delattr(name)
    same_as_plain(lambda: Stepping(GPT(), token_loss), texts(2))
    assert f"given up  {off}" in caplog.text
    assert f"applied   {on}" in caplog.text


def test_listed_techniques_that_miss_a_private_name_warn(monkeypatch):
    monkeypatch.delattr("torch._C._current_graph_task_id")
    names = [
        "ActivationCheckpointing",
        "AveragedAccumulation",
        "BatchScaling",
        "ChannelsLast",
        "ChunkedLoss",
        "Compile",
    ]
    names += ["EfficiencyMonitor", "FlashAttention", "GradientCaching", "MicroBatching", "SequencePacking"]
    trainer = Trainer(
        callbacks=[getattr(lit_efficient, name)() for name in names],
        **{"accelerator": "cpu", "strategy": "efficient", "max_epochs": 1, "logger": False, **QUIET},
    )
    with pytest.warns(NoEffectWarning, match="has no `torch._C._current_graph_task_id`") as caught:
        trainer.fit(Stepping(GPT(), token_loss), *[torch.utils.data.DataLoader(texts(2), batch_size=None)] * 2)
    assert sorted(str(each.message).split()[0] for each in caught if each.category is NoEffectWarning) == names
    assert trainer.global_step == 2
