"""``FlashAttention``: three ways in (``direct``, ``multihead``, ``eager``), one ``router``, and the kernels."""
