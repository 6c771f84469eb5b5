"""Tensors that hold only what has been needed so far: the real tokens of a padded batch, or the input of a head.

A packed block, or a large head, returns a ``Deferred`` of the plain shape. An operation on it does one of these:

1. it stays deferred, if it is known to work token by token;
2. it gives a plain tensor, if it provably needs neither the padding nor all the logits at once;
3. it computes the whole tensor for real, and the layers that it came from run plainly from then on.

So a missing rule costs time, never the result. ``tensor`` has the class, ``values`` what it holds, ``recipe`` the way
to the padding, and ``terms`` the way to the logits. The rules are in ``views``, ``by_token`` and ``losses``.
"""

from lit_efficient.deferred import by_token, losses, views  # noqa: F401  (they register their rules)
