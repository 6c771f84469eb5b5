from tests.support.accelerator import like_an_accelerator  # noqa: F401
