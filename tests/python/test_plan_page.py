"""The page of `gradplan inspect --html`, in a real browser."""

import html
import json
import os
import re
import subprocess

import pytest

from programs import gradplan

pytestmark = pytest.mark.chromium

MARKUP = "</script><img><!--<script>&amp;"
MODEL = {
    "format": 1,
    "inputs": {"x": "f32[256,512]", "label": "u8[256]"},
    "graph": [
        {"op": "linear", "args": ["x"], "out_features": 4096},
        {"name": MARKUP, "op": "tanh"},
        {"name": "logits", "op": "linear", "out_features": 10},
        {"name": "loss", "op": "cross_entropy", "args": ["logits", "label"]},
    ],
    "entries": {
        "train": {"minimize": "loss", "optimizer": {"type": "sgd", "lr": 0.1}},
        MARKUP: {"training": False, "outputs": ["loss"]},
    },
}

# Uses the page as a reader would, and notes what it shows.
VISIT = """<script>
const text = (id) => document.getElementById(id).textContent;
const chart = document.getElementById("chart");
const corner = chart.getBoundingClientRect();
const send = (Kind, type, [x, y], more = {}) =>
  chart.dispatchEvent(new Kind(type, {clientX: corner.x + x, clientY: corner.y + y, ...more}));
const middle = (buffer) => [layout().x(buffer.first + 0.25), layout().y(buffer.offset + buffer.bytes / 8)];
// The least within a patch, since a line or a label may cross any one pixel.
const opacity = ([x, y]) =>
  Math.min(...chart.getContext("2d").getImageData(x - 4, y - 4, 9, 9).data.filter((_, i) => i % 4 == 3));
const seen = {title: text("title"), peak: text("alive-note")};
seen.peakLines = document.querySelectorAll("#alive .line").length;

const largest = variant.arena.reduce((a, b) => (b.bytes > a.bytes ? b : a));
seen.opacity = opacity(middle(largest));
seen.tips = variant.arena.filter((buffer) => buffer.bytes > largest.bytes / 8).map((buffer) => {
  send(PointerEvent, "pointermove", middle(buffer));
  return document.getElementById("tip").innerText;
});
send(MouseEvent, "click", [layout().x(0.5), 100]);
seen.picked = text("alive-note");

const box = document.getElementById("search");
box.value = "no such buffer";
box.dispatchEvent(new Event("input"));
seen.found = text("found");
seen.dimmedOpacity = opacity(middle(largest));

const whole = view.high - view.low;
send(WheelEvent, "wheel", middle(largest), {deltaY: -300});
seen.zoom = whole / (view.high - view.low);

const entries = document.getElementById("variant");
seen.entries = [...entries.options].map((option) => option.text);
entries.selectedIndex = 1;
entries.dispatchEvent(new Event("change"));
seen.secondSummary = text("summary");
seen.images = document.images.length;
seen.fetched = performance.getEntriesByType("resource").length;
document.body.append(Object.assign(document.createElement("output"), {textContent: JSON.stringify(seen)}));
</script>"""


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    model, plan, page = folder / "<b>model.json", folder / "<i>.gplan", folder / "plan.html"
    model.write_text(json.dumps(MODEL, indent=1))
    gradplan("compile", model, "-o", plan)
    report = json.loads(gradplan("inspect", plan, "--json", "--html", page).stdout)
    page.write_text(page.read_text() + VISIT)
    browser = subprocess.run(
        [
            "chromium",
            "--headless",
            "--no-sandbox",  # It refuses to run as root otherwise.
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--enable-logging=stderr",
            "--window-size=1400,900",
            f"--user-data-dir={folder / 'profile'}",
            "--dump-dom",
            page.as_uri(),
        ],
        env={**os.environ, "DBUS_SYSTEM_BUS_ADDRESS": "disabled:", "DBUS_SESSION_BUS_ADDRESS": "disabled:"},
        capture_output=True,
        text=True,
        timeout=300,
        check=True,
    )
    assert not re.search("Uncaught|Content Security Policy", browser.stderr), browser.stderr
    return json.loads(html.unescape(re.search("<output>(.*)</output>", browser.stdout)[1])), report["entries"]


def test_it_opens_at_the_peak(visit):
    seen, entries = visit
    lines = entries["train"]["peak_by_line"]
    assert seen["peak"].endswith(
        f"in {sum(line['buffers'] for line in lines)} buffers, at launch {entries['train']['peak_launch']}"
    )
    assert seen["peakLines"] == len(lines)


def test_pointing_at_a_buffer_tells_its_life_and_source(visit):
    seen, entries = visit
    buffers = entries["train"]["buffers"]
    large = [buffer for buffer in buffers if buffer["bytes"] > max(each["bytes"] for each in buffers) / 8]
    for tip, buffer in zip(seen["tips"], large, strict=True):
        assert tip.startswith(buffer["name"])
        assert buffer["source"] in tip
        assert f"launches {buffer['first']} to {buffer['last']}" in tip


def test_the_controls_work(visit):
    seen, entries = visit
    assert seen["picked"].endswith("at launch 0")
    assert seen["found"] == "0 buffers"
    assert seen["dimmedOpacity"] < 100 < seen["opacity"]
    assert seen["zoom"] == pytest.approx(2)
    assert f"{entries[MARKUP]['kernels']} launches" in seen["secondSummary"]


def test_names_stay_text_and_nothing_is_fetched(visit):
    seen, _ = visit
    assert seen["title"].startswith("<i>.gplan needs")
    assert seen["entries"] == ["train", MARKUP]
    assert any(MARKUP in tip for tip in seen["tips"])
    assert seen["images"] == seen["fetched"] == 0
