"""Binds the stand-ins through which a model's attention reaches ``FlashAttention`` or a packed row."""

from lit_efficient.core.technique import Run
from lit_efficient.techniques.attention import direct, multihead


class WaysIn:
    """A service of the run. While neither technique is acting, the stand-ins hand each call on to torch."""

    def __init__(self, run: Run) -> None:
        direct.attach(run.module, run.attachments)
        multihead.attach(run.module, run.attachments)
