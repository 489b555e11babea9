"""Amounts of memory, as users write and read them."""

import re

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


def parse_bytes(text: str) -> int | None:
    """Return the bytes in a text such as "6GB" or "1.5 GiB", or ``None`` if it is not of that form."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt])(i?)b?\s*", text.lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2]]) if match else None


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{max(count, 0) / 1e6:,.1f} MB"
