"""Every use of a private API of torch, Lightning and torchmetrics. ``tests/core/test_private.py`` watches them."""

from lit_efficient.core.private.compiler import *
from lit_efficient.core.private.engines import *
from lit_efficient.core.private.loaders import *
from lit_efficient.core.private.loops import *
from lit_efficient.core.private.modules import *
from lit_efficient.core.private.optimizers import *
from lit_efficient.core.private.tensors import *
