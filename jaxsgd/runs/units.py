"""Quantities as people write them."""

import math
import re

from jaxsgd.errors import UsageError


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 9.95 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_rate(bits_a_second: float) -> str:
    return f"{format_bytes(bits_a_second)[:-1]}bit/s"


def parse_rate(text: str) -> float:
    """Bits a second, from such as "100Mbit", "1 Gbps" or "12.5 MB/s"."""
    number, unit = _split(text)
    unit, per = re.fullmatch(r"(?i)(.*?)(/s|/sec|/second|persecond|ps|)", unit).groups()  # type: ignore[union-attr]
    found = re.fullmatch(r"(?i)(k|m|g|t|kilo|mega|giga|tera)?(i?)(bits?|bytes?|b)", unit)
    if found and number > 0:
        prefix, binary, kind = found.groups("")
        # In "100mb" or "100MBPS", the case of the b says nothing. "mbps" is bits by custom.
        careless = kind == "b" and prefix in ("m", "g", "t") and per != "ps"
        shouted = kind == "B" and (per.isupper() or prefix in ("m", "g", "t"))
        if not (careless or shouted):
            power = "kmgt".index(prefix[0].lower()) + 1 if prefix else 0
            in_bytes = kind == "B" or kind.lower().startswith("byte")
            return number * (1024 if binary else 1000) ** power * (8 if in_bytes else 1)
    raise UsageError(
        f"bandwidth={text!r} must be above 0, and say bits or bytes: 100Mbit or 12.5MB/s"
    )


def parse_time(text: str) -> float:
    """Seconds, from such as "20ms" or "0.5 s"."""
    number, unit = _split(text)
    found = re.fullmatch(r"(|m|milli|u|µ|μ|micro|n|nano)s(ec(ond)?s?)?", unit.lower())
    if number == 0 and not unit:
        return 0.0
    if not found or not number >= 0:
        raise UsageError(f"latency={text!r} needs a unit of time: write such as 20ms or 500us")
    return number * {"": 1, "m": 1e-3, "milli": 1e-3, "n": 1e-9, "nano": 1e-9}.get(found[1], 1e-6)


def _split(text: str) -> tuple[float, str]:
    """The number, which is NaN if there is none, and the unit without its spaces."""
    found = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)(.*)", str(text))
    return (float(found[1]), "".join(found[2].split())) if found else (math.nan, "")
