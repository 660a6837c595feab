"""Reads JSON configs as people save them: with comments or trailing commas, as DeepSpeed allows, in any Unicode."""

import json
import re
from pathlib import Path
from typing import Any

from lowrank_core import LowRankError

_PLAIN_KEY = re.compile(r"[\w.$/#-]+")


def read_config(path: Path) -> dict[str, Any]:
    import hjson  # Not at the top: training from flags alone works without it.

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise LowRankError(f"{path} has the key {twice[0]!r} twice. Remove one.")
        return dict(pairs)

    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        try:
            config = json.loads(text, object_pairs_hook=unique)
        except json.JSONDecodeError:
            config = hjson.loads(text, object_pairs_hook=unique)
            _refuse_odd_keys(config, path)
    except OSError as error:
        raise LowRankError(f"The config {path} cannot be read ({error.strerror}). Name a JSON file.") from None
    except UnicodeDecodeError:
        raise LowRankError(f"The config {path} is not UTF-8 text. Save it as UTF-8.") from None
    except hjson.HjsonDecodeError as error:
        raise LowRankError(f"{path}, line {error.lineno}, is not JSON: {error.msg}. Correct it.") from None
    if not isinstance(config, dict) or not config:
        raise LowRankError(f"The config {path} is empty, or not a JSON object. Start from a file in configs/.")
    return config


def _refuse_odd_keys(config: Any, path: Path) -> None:
    """hjson takes curly quotes and no-break spaces for a part of the key."""
    if isinstance(config, dict) and (odd := [key for key in config if not _PLAIN_KEY.fullmatch(key)]):
        raise LowRankError(f'{path} has the key {odd[0]!r}. Use plain quotes (") and spaces.')


def without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """ "auto" asks the training script to choose, and so does a missing key. Only for 'bits' is it lowrank's own."""
    kept = {key: value for key, value in config.items() if value != "auto" or key == "bits"}
    return {key: without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := config.get(key, {}), dict):
        raise LowRankError(f"{key!r} in the config is {value!r}. It must be an object, in braces.")
    return value
