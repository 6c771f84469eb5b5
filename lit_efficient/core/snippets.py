"""Configs for the user to put on top of their own."""

from typing import Any

import yaml


def entry(name: str, arguments: dict[str, Any] | None = None) -> dict[str, Any]:
    """For one of our classes."""
    return {"class_path": f"lit_efficient.{name}"} | ({"init_args": arguments} if arguments else {})


def trainer_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump({"trainer": settings}, sort_keys=False)
