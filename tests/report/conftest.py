from base64 import b64decode
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpupca.cli import main


class Page(HTMLParser):
    """A report's tags, the cells of its tables, its findings and the words in its pictures."""

    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.tables, self.findings, self.pictures = source, [], [], [], {}
        self._open = None
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th", "li"):
            self._open = self.findings if tag == "li" else self.tables[-1][-1]
            self._open.append("")
        elif tag == "img":
            svg = ElementTree.fromstring(b64decode(attributes["src"].partition(",")[2]))
            self.pictures[attributes["alt"]] = [text.text for text in svg.findall(".//{*}text")]

    def handle_endtag(self, tag):
        if tag in ("td", "th", "li"):
            self._open = None

    def handle_data(self, data):
        if self._open is not None:
            self._open[-1] += data


@pytest.fixture
def no_pictures(monkeypatch):
    """Skip the drawing, which takes most of a small report's time."""
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("gpupca.report.figures._figure", lambda *_, **__: "")


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """Return a function that runs `gpupca report` and gives the page or the error message."""
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        actual = main(["report", *arguments, "-o", "report.html", "--device=cpu", "--overwrite"])
        error = capsys.readouterr().err
        assert (actual, len(error.splitlines())) == (status, status), error
        return error if status else Page(Path("report.html").read_text("utf-8"))

    return run
