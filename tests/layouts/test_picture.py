"""Pictures of layouts, as text, as SVG and in a browser."""

import html
import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from gluon import layouts as L
from gluon.core.dtypes import float32
from gluon.core.errors import CompilationError

ROWS = L.BlockedLayout([1, 2], [8, 4], [2, 1], [1, 0])
PLAIN = L.SwizzledSharedLayout(1, 1, 1, [1, 0])
MARKUP = '</title><script>document.title = "ran"</script><b>&amp; [red]\x1b[2J'


def tooltips(picture):
    return [node.text for node in ElementTree.fromstring(picture.svg()).iter("{http://www.w3.org/2000/svg}title")]


@pytest.mark.parametrize(
    "layout, shape",
    [
        (ROWS, [4, 16]),
        (L.SliceLayout(0, ROWS), [64]),
        (L.BlockedLayout([1, 1, 2], [2, 4, 8], [1, 2, 1], [2, 1, 0], [[1, 0, 0]]), [4, 4, 8]),
        (L.NVMMADistributedLayout([3, 0], [4, 1], [16, 24, 16]), [128, 24]),
    ],
)
def test_cells_name_the_first_holder(layout, shape):
    for tip in tooltips(layout.picture(shape))[::13]:
        element, place = tip.split(": ")
        first = layout.holders(shape, json.loads(element))[0]
        assert (
            place.removeprefix(f"CTA {first.block}, ")
            == f"warp {first.warp}, lane {first.lane}, register {first.register}"
        )


def test_memory_cells():
    assert "[1, 0]: offset 72, byte 144, bank 4" in tooltips(L.NVMMASharedLayout(128, 16).picture([3, 8, 64]))
    tips = tooltips(L.TensorMemoryLayout((64, 4), 1).picture([64, 4]))
    assert "[17, 2]: tensor-memory lane 33, column 2, byte 0, reached by warp 1" in tips


def test_text(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    ROWS.show([2, 8])
    printed = capsys.readouterr().out
    assert "1  T4:0 T4:1 T5:0 T5:1 T6:0 T6:1 T7:0 T7:1" in printed and "\x1b" not in printed
    assert "8 holders, in different lanes and warps" in printed


def test_a_terminal_gets_colour_in_bands_that_fit(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm", "COLUMNS": "60"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)
    ROWS.show([16, 64], title=MARKUP)
    printed = capsys.readouterr().out
    assert "48;2;" in printed and "[red]" in printed and "\x1b[2J" not in printed
    grid = [line for line in re.sub("\x1b.*?m", "", printed).splitlines() if re.search(r"T\d+:", line)]
    assert len(grid) == 16 * 8 and max(map(len, grid)) <= 60


def test_a_notebook_shows_it_once(monkeypatch):
    shown = []
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=object())))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda data, raw: shown.append(data)))
    ROWS.show([2, 8])._ipython_display_()  # as the last line of a cell
    assert len(shown) == 1 and "<svg" in shown[0]["text/html"]


def test_two_layouts():
    down = L.BlockedLayout([1, 1], [32, 1], [1, 2], [0, 1])
    assert "32-way bank conflicts" in str(down.picture([32, 32], PLAIN, float32))
    assert "shared memory" in ROWS.picture([32, 32], down).verdict
    assert "free" in ROWS.picture([32, 32], L.to_linear_layout(ROWS, [32, 32])).verdict


def test_files_and_mistakes(tmp_path):
    ROWS.show([2, 8], title=MARKUP, file=tmp_path / "a.svg")
    assert "<script>" in "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    with pytest.raises(ValueError, match="format"):
        ROWS.show([2, 8], file=tmp_path / "a.png")
    with pytest.raises(CompilationError, match="too many elements"):
        ROWS.show([1024, 1024])
    with pytest.raises(CompilationError, match="another layout"):
        ROWS.show([2, 8], float32)


POINT = """<script>
const box = document.querySelectorAll(".panel")[0].children[9 * 8 + 3].getBoundingClientRect();
document.elementFromPoint(box.x + 4, box.y + 4).dispatchEvent(new PointerEvent("pointerover", {bubbles: true}));
document.body.dataset.seen = JSON.stringify({
  status: document.getElementById("status").textContent,
  related: document.querySelectorAll(".panel")[0].querySelectorAll(".related").length,
  title: document.title,
  bold: document.querySelectorAll("b").length,
  requests: performance.getEntriesByType("resource").length,
});
</script>"""


@pytest.mark.slow
def test_pointing_in_a_browser(tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    page = tmp_path / "layout.html"
    page.write_text(ROWS.picture([16, 8], PLAIN, title=MARKUP).html() + POINT)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--window-size=900,900"]
    command = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert json.loads(html.unescape(re.search('data-seen="(.*?)"', dom)[1])) == {
        "status": "[9, 3]: warp 1, lane 5, register 1\n[9, 3]: offset 75, byte 300, bank 11",
        "related": 2,
        "title": MARKUP.replace("\x1b", "\\x1b"),
        "bold": 0,
        "requests": 0,
    }
