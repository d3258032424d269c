"""Detects binary and non-UTF-8 files. Tools assume UTF-8, and report another encoding instead of guessing it."""

import codecs

UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
CONVERSION_HINT = "Convert it first, with a command such as iconv."


def is_binary(head: bytes) -> bool:
    return b"\0" in head[:8192] or head.startswith(UTF16_BOMS)


def describe_binary_file(path: str, size: int) -> str:
    return f"{path} is a binary file of {size} bytes, or text that is not UTF-8, such as UTF-16."


def is_utf8(data: bytes | bytearray, *, is_complete: bool = True) -> bool:
    """Whether `data` is valid UTF-8. Unless `is_complete`, it may end in the middle of a character."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data, is_complete)
    except UnicodeDecodeError:
        return False
    return True
