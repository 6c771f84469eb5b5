"""Binds the stand-ins through which a model's attention reaches ``FlashAttention`` or a packed row."""

from lit_efficient.core.technique import Run
from lit_efficient.techniques.attention import direct, multihead


class WaysIn:
    """Attaches the stand-ins once for a run. While neither technique is acting, they hand each call on to torch."""

    def __init__(self, run: Run) -> None:
        direct.attach(run.module, run.attachments)
        multihead.attach(run.module, run.attachments)
