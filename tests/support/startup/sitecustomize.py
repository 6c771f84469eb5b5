import atexit
import gc
import sys
from functools import partial
from importlib.machinery import PathFinder

gc.set_threshold(200_000, 20, 100)
atexit.register(gc.freeze)  # else the end of each process walks all of torch's objects several times


class LeanMetrics:
    """torchmetrics imports these for metrics that no test uses, which is a third of each new process's start."""

    UNUSED = ("_TRANSFORMERS_GREATER_EQUAL_4_4", "_MATPLOTLIB_AVAILABLE", "_SCIPI_AVAILABLE")

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        change = {"torchmetrics": cls.without_scipy, "torchmetrics.utilities.imports": cls.without_unused}.get(name)
        spec = change and PathFinder.find_spec(name, path)
        if spec:
            spec.loader.exec_module = partial(change, spec.loader.exec_module)
        return spec

    @staticmethod
    def without_scipy(load, module):
        from lightning_utilities.core import imports

        available = imports.package_available
        imports.package_available = lambda name: name != "scipy" and available(name)
        load(module)
        imports.package_available = available

    @classmethod
    def without_unused(cls, load, module):
        load(module)
        vars(module).update(dict.fromkeys(cls.UNUSED, False))


sys.meta_path.insert(0, LeanMetrics)
