"""Writes a run and its report into a directory, without ever leaving a half-written file there."""

import tempfile
from pathlib import Path

from . import BenchError, charts, document, frame, report, results

HTML_NAME = "report.html"
TEXT_NAMES = (results.FILE_NAME, "results.csv", "report.md", "summary.md", HTML_NAME)


def prepare_directory(directory: Path) -> None:
    """Call this before measuring, so that a bad path does not cost a run."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        stored = directory / results.FILE_NAME
        holds_a_run = stored.exists() and results.FORMAT.encode() in stored.read_bytes()
    except OSError as error:
        raise BenchError(f"cannot write a report into {directory}: {error.strerror}") from error
    in_the_way = [name for name in (*TEXT_NAMES, *charts.FILE_NAMES) if (directory / name).exists()]
    if in_the_way and not holds_a_run:
        raise BenchError(f"{directory} holds {in_the_way[0]} but no earlier run; move it or choose another --out")


def write_report(run: results.Run, directory: Path) -> None:
    prepare_directory(directory)
    blocks = report.compose(run)
    texts = (
        results.dumps(run),
        frame.to_csv(frame.to_frame(run)),
        document.to_markdown(blocks),
        document.to_markdown(blocks, with_charts=False),
        document.to_html(blocks),
    )
    files = dict(zip(TEXT_NAMES, texts, strict=True))
    files |= {block.file_name: block.svg for block in blocks if isinstance(block, document.Chart)}
    try:
        with tempfile.TemporaryDirectory(dir=directory, prefix=".writing-") as staging:
            for name, text in files.items():
                Path(staging, name).write_text(text, encoding="utf-8")
            for name in files:
                Path(staging, name).replace(directory / name)
        for name in set(charts.FILE_NAMES) - set(files):
            (directory / name).unlink(missing_ok=True)
    except OSError as error:
        raise BenchError(f"cannot write a report into {directory}: {error.strerror}") from error
