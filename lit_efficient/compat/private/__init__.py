"""Every use of a private API of torch, Lightning and torchmetrics. ``tests/core/test_private.py`` watches them."""

from lit_efficient.compat.private.compiler import *
from lit_efficient.compat.private.engines import *
from lit_efficient.compat.private.loaders import *
from lit_efficient.compat.private.loops import *
from lit_efficient.compat.private.modules import *
from lit_efficient.compat.private.names import *
from lit_efficient.compat.private.optimizers import *
from lit_efficient.compat.private.tensors import *
