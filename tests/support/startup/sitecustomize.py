import atexit
import gc
import sys
from importlib.machinery import PathFinder

gc.set_threshold(200_000, 20, 100)
atexit.register(gc.freeze)  # else the end of each process walks all of torch's objects several times


class LeanMetrics:
    """torchmetrics imports these for metrics that no test uses, which is a third of each new process's start."""

    UNUSED = ("_TRANSFORMERS_GREATER_EQUAL_4_4", "_MATPLOTLIB_AVAILABLE", "_SCIPI_AVAILABLE")

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "torchmetrics.utilities.imports":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), vars(module).update(dict.fromkeys(cls.UNUSED, False)))
        return spec


sys.meta_path.insert(0, LeanMetrics)
