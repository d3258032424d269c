"""Timestamps and durations. Both are integer milliseconds, and timestamps count from the Unix epoch."""

import re
import time
from datetime import UTC, datetime, timedelta

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1}
_DURATION_PATTERN = re.compile(r"(\d{1,12}(?:\.\d+)?) ?(ms|s|m|h|d)")
_MAX_DURATION = 36_500 * DAY


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def to_datetime(timestamp: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=timestamp)


def to_timestamp(moment: datetime) -> int:
    """Interprets a naive `moment` as UTC, never as the server's local time."""
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - _EPOCH) // timedelta(milliseconds=1)


def format_day(timestamp: int) -> str:
    return to_datetime(timestamp).date().isoformat()


def format_rfc3339(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_duration(text: object) -> int:
    match = _DURATION_PATTERN.fullmatch(text.strip()) if isinstance(text, str) else None
    if not match:
        raise ValueError(f'{text!r} is not a duration; write a number and a unit, such as "500ms", "2s" or "90d"')
    duration = round(float(match[1]) * _UNITS[match[2]])
    if not 0 < duration <= _MAX_DURATION:
        raise ValueError(f'{text!r} is out of range; a duration lies between "1ms" and "36500d"')
    return duration


def format_duration(duration: int) -> str:
    """Formats `duration` in its largest unit, with one decimal: `250ms`, `1.5s`, `90d`."""
    unit = next((name for name, size in _UNITS.items() if duration >= size), "ms")
    return f"{round(duration / _UNITS[unit], 1):g}{unit}"


class Stopwatch:
    """Measures monotonic time since its creation."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    @property
    def elapsed_ms(self) -> int:
        return round((time.monotonic() - self._start) * SECOND)
