"""Names the kind of a file that was given to `ropeway batch` and is not JSON Lines."""

from pathlib import Path

HEAD_BYTES = 1 << 16
_AS_LINES = 'write one JSON object on each line, such as {"prompt": "Hello"}'
_SIGNATURES = {
    b"PK\x03\x04": f"a zip archive, such as an Excel workbook; {_AS_LINES}",
    b"\xd0\xcf\x11\xe0": f"an Office document, such as an Excel workbook; {_AS_LINES}",
    b"PAR1": f"a Parquet file; {_AS_LINES}",
    b"ARROW1": f"an Arrow file; {_AS_LINES}",
    b"%PDF-": f"a PDF file; {_AS_LINES}",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"\xff\xfe": "UTF-16; save it as UTF-8",
    b"\xfe\xff": "UTF-16; save it as UTF-8",
}
_SUFFIXES = {".csv": "CSV", ".tsv": "TSV", ".yaml": "YAML", ".yml": "YAML", ".xml": "XML"}
_SEPARATORS = {"\t": "TSV", ",": "CSV", ";": "CSV"}


def other_kind(path: Path, head: bytes) -> str | None:
    """Return what the file is and what to do about it, or None if it looks like JSON Lines with a faulty first row."""
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return kind
    if b"\0" in head:
        return f"a binary file, or text that is not UTF-8; {_AS_LINES}"
    lines = [line.strip() for line in head.decode("utf-8-sig", "replace").splitlines() if line.strip()]
    if not lines:
        return None
    if lines[0].startswith("["):
        return "a JSON array; put each of its objects on a line, as `jq -c '.[]'` does"
    if lines[0] == "{":
        return "indented JSON; put each object on one line, as `jq -c .` does"
    if any(line.startswith("{") for line in lines[:10]):
        return None
    return f"{_SUFFIXES.get(path.suffix.lower()) or _kind_of_text(lines[0])}; {_AS_LINES}"


def _kind_of_text(first_line: str) -> str:
    """A table starts with the names of its columns, which are short."""
    for separator, kind in _SEPARATORS.items():
        names = first_line.split(separator)
        if len(names) > 1 and all(len(name.split()) <= 2 and not name.endswith((".", "?", "!")) for name in names):
            return kind
    return "plain text"
