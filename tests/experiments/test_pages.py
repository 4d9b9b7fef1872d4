"""Each page is checked as it is sent, and with `-m browser` as Chromium holds it after loading."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from support import history, result, serving, task, trajectory, turn, user
from sweeping import Workplace, cli
from toy_agent import HOSTILE

SHOWN = HOSTILE.replace("\x1b", r"\x1b")
HOSTILE_ID = "\"><b id='injected'>é"
_QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append(element := {"tag": tag, "text": "", **dict(attributes)})
        self._open += [] if tag in ("meta", "link") else [element]

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for element in self._open:
            element["text"] += data

    def texts(self, name, value):
        return [element["text"].strip() for element in self.elements if element.get(name) == value]

    def assert_inert(self):
        assert not self.texts("id", "injected")
        assert not self.texts("tag", "script")
        assert {e.get("src") or e.get("href") for e in self.elements} <= {None, "data:,", "metrics"}


@pytest.fixture(params=["as sent", pytest.param("in Chromium", marks=pytest.mark.browser)])
def load(request, tmp_path):
    def in_chromium(url, html):
        browser = os.environ.get("CHROMIUM") or shutil.which("chromium")
        assert browser, "no chromium on PATH: run .ci/browser, or set CHROMIUM"
        flags = [*_QUIET.split(), "--disable-sync", "--no-proxy-server", f"--user-data-dir={tmp_path / 'profile'}"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        command = [browser, "--headless", *flags, "--dump-dom", url]
        return Page(subprocess.run(command, capture_output=True, text=True, timeout=90, check=True).stdout)

    return in_chromium if request.param == "in Chromium" else lambda url, html: Page(html)


def test_the_report_shows_the_drop_and_keeps_markup_as_text(tmp_path, load):
    steps = turn("", "c0"), result("c0"), turn("", "c1", command="echo '<hr>' && make"), result("c1"), turn("done")
    fragile = trajectory(user("Fix it."), *steps, instance_id=HOSTILE_ID)
    place = Workplace(tmp_path, fragile, task("lazy"), plan={f"{HOSTILE_ID}@2": "diverge", "lazy@2": "quit"})
    place.sweep("--concurrency-sweep=1,2")
    cli("report", place.out, "--html", path := tmp_path / "report.html")
    page = load(path.as_uri(), path.read_text())
    page.assert_inert()
    assert page.texts("tag", "h1") == ["Accuracy drops from 100.0% at concurrency 1 to 50.0% at 2."]
    assert page.texts("class", "command") == ["echo '<hr>' && make"]
    assert page.texts("class", "recorded") == ["returncode: 0\nok"]
    assert page.texts("class", "observed") == [f"returncode: 1\n{SHOWN}"]
    assert page.texts("class", "name") == [HOSTILE_ID, "lazy"] * 2
    assert page.texts("tag", "circle")[:2] == ["100.0%", "50.0%"]
    assert len(page.texts("class", "chart")) == 2
    assert "1 of 3, passed" in page.texts("id", "short")[0]


def test_the_status_page_needs_the_key_and_keeps_markup_as_text(serve, load):
    recorded = task("a")
    served = serve(recorded, task("b", instance_id=HOSTILE_ID + "\ud800"), api_key="open-sesame")
    key = {"x-api-key": "open-sesame"}
    served.chat([*history(recorded, 1)[:-1], result("call_a_0", f"returncode: 1\n{HOSTILE}")], headers=key)
    served.chat([user("Hello")], headers=key | {"x-replay-instance": HOSTILE.replace("\x1b", "%1B")})
    assert served.http.get("/").status_code == 401
    html = served.http.get("/", headers=key).text
    assert "open-sesame" not in html
    page = load(f"http://user:open-sesame@127.0.0.1:{served.port}/", html)
    page.assert_inert()
    assert page.texts("tag", "h1") == ["Serving 2 trajectories"]
    assert page.texts("class", "tiles")[0].split()[:3] == ["2calls", "1misses", "1divergences"]
    assert SHOWN in page.texts("id", "incidents")[0]
    assert "tool 'bash' gave exit 1, but exit 0" in page.texts("id", "incidents")[0]
    assert HOSTILE_ID in page.texts("id", "loaded")[0]


def test_the_status_page_of_a_recorder_hides_its_upstream(serve, tmp_path):
    upstream = serve(task("a"))
    with serving(upstream=upstream.url, output=tmp_path / "new.jsonl") as recorder:
        html = recorder.http.get("/").text
    assert Page(html).texts("tag", "h1") == ["Recording: 0 trajectories so far"]
    assert str(upstream.port) not in Page(html).texts("tag", "main")[0]
