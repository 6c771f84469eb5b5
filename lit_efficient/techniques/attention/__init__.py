"""Implements ``FlashAttention``. ``direct``, ``multihead`` and ``eager`` catch calls, and ``router`` runs them."""
