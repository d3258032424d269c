"""Counts the lines of ordinary code that are masked: `python -m tests.redaction.corpus DIRECTORY SUFFIX`."""

import sys
from pathlib import Path

from wakeline.redaction.redactor import Redactor


def find_masked_lines(paths):
    """Returns the byte count and the line count of `paths`, and each line that masking changed."""
    redactor = Redactor([])
    size, line_count, masked_lines = 0, 0, []
    for path in paths:
        text = path.read_text(errors="replace")
        output_lines = set(redactor.mask_text(text).split("\n"))
        lines = text.split("\n")
        size += len(text.encode())
        line_count += len(lines)
        masked_lines += [line for line in lines if line not in output_lines]
    return size, line_count, masked_lines


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    files = (path for path in directory.rglob(f"*{sys.argv[2]}") if path.is_file())
    size, line_count, masked_lines = find_masked_lines(
        path for path in files if not {"test", "tests", "site-packages"} & set(path.relative_to(directory).parts)
    )
    print(*(line.strip()[:150] for line in masked_lines), sep="\n")
    ratio = line_count // max(len(masked_lines), 1)
    print(f"{size / 1e6:.1f} MB, {line_count} lines, {len(masked_lines)} masked: 1 in {ratio}")
