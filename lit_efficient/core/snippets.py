"""Writes the bits of YAML that messages and plans offer the user to add to their config."""

from typing import Any

import yaml


def entry(name: str, arguments: dict[str, Any] | None = None) -> dict[str, Any]:
    """The config entry for one of this library's classes."""
    return {"class_path": f"lit_efficient.{name}"} | ({"init_args": arguments} if arguments else {})


def trainer_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump({"trainer": settings}, sort_keys=False)
