"""Finds a model's `config.json`, on disk or on the Hugging Face hub, and reads it."""

import json
import re
from pathlib import Path
from typing import Any

from ...errors import UsageError
from ..reading import read_text

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)")
_FILES = ["config.json", "*quant*_config.json"]


def find_config(model: Path) -> Path:
    """`model` is a config, its folder, or else a name such as `Qwen/Qwen3-8B`."""
    if not model.exists() and _HUB_NAME.fullmatch(str(model)):
        model = _download(str(model))
    return model / "config.json" if model.is_dir() else model


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise UsageError(
            f"there is no file or folder {name}; to look on the hub, install huggingface_hub"
        ) from None
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the client lets its HTTP library's errors through
        raise UsageError(
            f"there is no file or folder {name}, and the hub did not give it: {error}"
        ) from None


def read_config(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_text(path, "model config"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise UsageError(f"{path} is not a model config: it holds no JSON object")
    return fields
