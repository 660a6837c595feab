"""Sizes, times and rates, to and from text."""

import re

from lowrank_core import LowRankError

_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_NUMBER = r"\s*(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def long_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.{int(seconds < 100 * length)}f} {unit}"
    return duration(seconds)


def count(number: float) -> str:
    for unit in ("", "k", "M", "B"):
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}T"


def rate(bytes_a_second: float) -> str:
    return size(8 * bytes_a_second).replace("B", "bit/s")


def _scaled(number: str, prefix: str, binary: str) -> float:
    return float(number) * (1024 if binary else 1000) ** _PREFIXES[prefix.lower()]


def _within(value: float, least: float, most: float, text: str, limits: str) -> float:
    if not least <= value <= most:
        raise LowRankError(f"{text!r} is out of range. Give a value from {limits}.")
    return value


def read_rate(text: str) -> float:
    """Bytes a second. A small b is a bit, and a capital B a byte."""
    match = re.fullmatch(rf"{_NUMBER}([kmgt]?)(i?)(bits?|bytes?|b)\s*(?:ps|/s|/sec)\s*", text, re.IGNORECASE)
    if not match or not float(match[1]) or (match[4] == "B" and "ps" in text.lower() and text.isupper()):
        raise LowRankError(f"The rate {text!r} needs a number above 0 and a clear unit, such as 10Gbps or 1.25GB/s.")
    in_bytes = match[4] == "B" or match[4].lower().startswith("byte")
    return _within(_scaled(match[1], match[2], match[3]) / (1 if in_bytes else 8), 1, 1e18, text, "1 B/s to 1e6 TB/s")


def read_size(text: str) -> float:
    if not (match := re.fullmatch(rf"{_NUMBER}([kKMGT]?)(i?)B\s*", text)):
        raise LowRankError(f"The size {text!r} needs a number and a unit of bytes, such as 80GB.")
    return _within(_scaled(match[1], match[2], match[3]), 1, 1e18, text, "1 B to 1e6 TB")


def read_count(text: str) -> float:
    if not (match := re.fullmatch(rf"{_NUMBER}([kmbgt]?)\s*", text, re.IGNORECASE)):
        raise LowRankError(f"{text!r} is no number of tokens. Write it as 500k, 4M, 140B or 1.5T.")
    return _within(_scaled(match[1], match[2].lower().replace("b", "g"), ""), 1, 1e16, text, "1 to 10,000T")


def read_duration(text: str) -> float:
    if not (match := re.fullmatch(rf"{_NUMBER}(us|µs|ms|s)\s*", text)):
        raise LowRankError(f"The time {text!r} needs a number and a unit, such as 60ms.")
    return _within(float(match[1]) * {"s": 1, "ms": 1e-3}.get(match[2], 1e-6), 0, 3600, text, "0 s to 3600 s")
