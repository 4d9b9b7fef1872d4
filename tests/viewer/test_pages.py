"""Each page is checked as it is sent, and with `-m browser` as Chromium holds it after loading."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from urllib.parse import urljoin

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from msgspec.structs import replace
from support import (
    BASH,
    chat_body,
    history,
    result,
    serving,
    store,
    task,
    trajectory,
    turn,
    user,
)
from sweeping import Workplace, cli
from toy_agent import HOSTILE

from replay_service import create_app
from replay_service.matching.explaining import Excerpt
from replay_service.matching.outcome import Difference, Texts
from replay_service.secrets import Secrets
from replay_service.server.incidents import KEPT
from replay_service.settings import Settings
from replay_service.trajectory import (
    OTHER_API,
    Attachment,
    Kept,
    Message,
    Opaque,
    Reasoning,
    Text,
    Timing,
    ToolCall,
    Trajectory,
    Turn,
    Usage,
    Wire,
)
from replay_service.viewer.marking import marked

SHOWN = HOSTILE.replace("\x1b", r"\x1b")
WORDS = " ".join(f"w{n}" for n in range(900))
HOSTILE_ID = "\"><b id='injected'>é"
_OUR_OWN = re.compile(r"data:,$|metrics$|\./[?#]|recording(?:-turn|-text)?(?:\?|$)")
_QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append(element := {"tag": tag, "text": "", **dict(attributes)})
        self._open += [] if tag in ("meta", "link", "input") else [element]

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
        addresses = {e[name] for e in self.elements for name in ("src", "href", "action") if name in e}
        assert [address for address in addresses if not _OUR_OWN.match(address)] == []

    def link(self, text):
        return next(e["href"] for e in self.elements if e["tag"] == "a" and text in e["text"])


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
    drop = "Accuracy is 100.0% at concurrency 1 and 50.0% at concurrency 2: too few trials differ to rule out chance."
    assert drop in page.texts("class", "lead")
    assert "hroughput" in page.texts("tag", "h1")[0]
    assert page.texts("class", "command") == ["echo '<hr>' && make"]
    assert page.texts("class", "recorded") == ["returncode: 0\nok"]
    assert page.texts("class", "observed") == [f"returncode: 1\n{SHOWN}"]
    assert page.texts("class", "name") == [HOSTILE_ID, "lazy"] * 2
    assert page.texts("tag", "circle")[6:8] == ["100.0%", "50.0%"]
    assert len(page.texts("class", "chart")) == 4
    assert len(page.texts("class", "resource")) == 6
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
    assert "replay-service serve" in Page(html).texts("id", "loaded")[0]


class Browser:
    """Follows links as a browser does, in an app that is mounted under a prefix."""

    def __init__(self, path, **options):
        outer = FastAPI()
        outer.mount("/under/here", create_app(path, **options))
        self.client, self.url = TestClient(outer), "/under/here/"
        self.open("./")

    def open(self, address, status=200):
        self.url = urljoin(self.url, address)
        response = self.client.get(self.url)
        assert response.status_code == status
        self.html, self.page = response.text, Page(response.text)
        self.page.assert_inert()
        return self.page

    def click(self, text):
        return self.open(self.page.link(text))

    def ask(self, *messages):
        return self.client.post("/under/here/v1/chat/completions", json=chat_body(messages))

    def titles(self):
        return [text.split("\n")[0] for text in self.page.texts("class", "text task")]


@pytest.fixture
def browse(tmp_path):
    return lambda *trajectories, **options: Browser(store(tmp_path / "store.jsonl", *trajectories), **options)


def test_a_turn_shows_all_that_it_holds_as_text(serve, load):
    parts = Reasoning(f"think {HOSTILE}"), Opaque("responses", {"type": HOSTILE_ID, "query": "tides"}), Text(HOSTILE)
    call = ToolCall("c0", HOSTILE_ID, json.dumps({"command": f"make\n{HOSTILE}"}))
    prompt = Message("user", f"Look {HOSTILE}\ud800", attachments=(Attachment("image", '{"url":"cat.png"}'),))
    refused = Wire("chat", 429, body={"error": "slow down"})
    turns = (
        Turn(
            (*parts, call),
            "length",
            Usage(1200, 30, cached_tokens=1000),
            inputs=(Message("system", "Be brief."), prompt),
            timing=Timing(started=86400, first_token=0.25, duration=1.5),
            tools=(BASH,),
            response_id="resp_7",
        ),
        Turn((Text("Summed up."),), inputs=(result("c0", HOSTILE, exit_code=2),)),
        Turn((), inputs=(Kept(0, 5),), rewrites=True, side=True, unread=True, wire=refused),
        Turn(
            (),
            inputs=(user("POST /embeddings"),),
            rewrites=True,
            side=True,
            unread=True,
            wire=Wire(OTHER_API, text="[0.5]"),
        ),
        Turn((Text("Done."),), inputs=(Kept(0, 1), user("So far: nothing.")), rewrites=True),
    )
    served = serve(Trajectory(turns, model=HOSTILE_ID, trailing=(user("Thanks."),)), api_key="open-sesame")
    key = {"x-api-key": "open-sesame"}
    address = Page(served.http.get("/", headers=key).text).link("Look")
    page = load(
        f"http://user:open-sesame@127.0.0.1:{served.port}/{address}", served.http.get(address, headers=key).text
    )
    page.assert_inert()
    assert page.texts("tag", "h3") == [
        "Turn 0",
        "Turn 1",
        "Call without a reply, before turn 2",
        "Call on another route, before turn 2",
        "Turn 2",
    ]
    tools, *texts = page.texts("tag", "pre")
    assert json.loads(tools) == [BASH]
    assert texts == [
        "Be brief.",
        f'Look {SHOWN}\ufffd\n[image] {{"url":"cat.png"}}',
        f"think {SHOWN}",
        json.dumps(parts[1].item, indent=2, ensure_ascii=False),
        SHOWN,
        f"command:\nmake\n{SHOWN}",
        SHOWN,
        "Summed up.",
        '{\n  "error": "slow down"\n}',
        "POST /embeddings",
        "[0.5]",
        "So far: nothing.",
        "Done.",
        "Thanks.",
    ]
    first = page.texts("id", "index-0")[0]
    assert "length · 1,200 in (1,000 cached) · 30 out · first token 0.25 s · took 1.50 s · 1970-01-02 00:00:00" in first
    assert "exit 2" in first
    assert "Messages kept: 1. New: 1." in page.texts("id", "index-4")[0]
    fields = Page(served.http.get(page.link("all fields"), headers=key).text)
    assert json.loads(fields.texts("id", "text")[0])["response_id"] == "resp_7"
    for path in (address, page.link("all fields"), address.replace("recording", "recording-turn")):
        assert served.http.get(path).status_code == 401


def test_tasks_are_listed_by_their_own_words_and_searched_in_full(browse):
    template = "Please solve the issue below, and mind the style of the code around it. " * 3
    texts = [f"{template}Case {n} {'filler ' * 50}{'Odd & Ünique' if n % 2 else 'even'}" for n in range(120)]
    browser = browse(*(trajectory(user(text), turn("ok")) for text in texts))
    assert "sha1:" not in browser.page.texts("id", "loaded")[0]
    assert [title.partition(" filler")[0] for title in browser.titles()] == [
        f"Please solve the issue below,… {n}" for n in range(50)
    ]
    assert browser.open("./?q=ÜNIQUE+%26+odd").texts("tag", "h2")[1] == "60 tasks found"
    browser.click("→")
    assert [int(title.split()[5]) for title in browser.titles()] == list(range(101, 120, 2))
    assert "No task" in browser.open("./?q=%22%3E%3Cb+id%3Dinjected%3E").texts("id", "loaded")[0]


def test_a_title_leaves_out_the_template_of_a_known_agent(browse):
    prompt = "You are an AI assistant.\nTask Description:\nAdd up numbers.txt.\nCurrent terminal state:\nroot@a1:/#"
    assert browse(trajectory(user(prompt), turn("ok"), agent="terminus-2")).titles() == ["Add up numbers.txt."]


def test_a_long_run_is_paged_and_loses_no_turn(browse):
    browser = browse(task("a", turns=45))
    texts = browser.click("Fix it").texts("tag", "pre")
    for _ in range(2):
        texts += browser.click("→").texts("tag", "pre")
    steps = [text for n in range(44) for text in (f"a step {n}", "command: ls", "returncode: 0\nok")]
    assert texts == ["# Task: a\nFix it.", *steps, "a done"]
    address = browser.url.partition("&")[0]
    for query, first in {"turn=33": 33, "turn=999": 44, "start=999": 40, "start=-5": 0}.items():
        assert browser.open(f"{address}&{query}").texts("tag", "h3")[0] == f"Turn {first}"
    text = address.replace("recording", "recording-text")
    for wrong in ("recording?id=none", f"{text}&index=45", f"{text}&index=-1", f"{text}&block=9"):
        browser.open(wrong, 404)


def test_a_huge_turn_makes_a_small_page_from_which_all_is_reached(browse):
    long = "".join(f"{n:09}|" for n in range(15_000))
    browser = browse(trajectory(*(user(f"note {n}") for n in range(120)), turn(long)))
    recording = browser.page.link("note 0")
    browser.open(recording)
    assert len(browser.html) < 30_000
    notes = browser.click("105 more").texts("tag", "pre") + browser.click("→").texts("tag", "pre")
    assert notes[:-1] == [f"note {n}" for n in range(120)]
    pieces = browser.click("all 150,000").texts("id", "text") + browser.click("→").texts("id", "text")
    assert "".join(pieces) == long


def test_attempts_and_sub_agents_are_linked(browse):
    helper = trajectory(user("List the files."), turn("two files"), session="child", parent_session="second")
    browser = browse(task("a", tag="x"), task("a", tag="y", session="second"), helper)
    assert not browser.click("Fix it").texts("id", "relatives")
    [second] = [e["href"] for e in browser.page.elements if e["tag"] == "a" and e["text"] == "1"]
    assert "ay done" in browser.open(second).texts("tag", "pre")
    assert "two files" in browser.click("List the files.").texts("tag", "pre")
    assert "ay done" in browser.click("The main run").texts("tag", "pre")


def test_a_recording_shows_its_reward_and_its_file(browse):
    browser = browse(task("a", reward=0.0, source="jobs/<b>/log.json"), trajectory(user("No verdict."), turn("ok")))
    unjudged = browser.page.link("No verdict.")
    assert "jobs/<b>/log.json" in browser.click("Fix it").texts("tag", "code")
    assert "· reward 0" in browser.html
    browser.open(unjudged)
    assert "· reward" not in browser.html


@pytest.mark.parametrize("filler", ["", WORDS], ids=["short", "long"])
def test_a_miss_links_to_the_nearest_recording_with_the_difference_marked(browse, filler):
    text = f"{filler} Paint the {{}} fence before the {{}} comes. {filler}"
    browser = browse(task("other"), trajectory(user(text.format("red", "rain")), turn("Painted.")))
    assert browser.ask(user(text.format("dark <b>", "snow"))).headers["x-replay-outcome"] == "miss"
    browser.open("./")
    page = browser.click("Turn 0: ")
    assert (page.texts("tag", "del"), page.texts("tag", "ins")) == (["red", "rain"], ["dark <b>", "snow"])
    assert "Painted." in page.texts("class", "card turn nearest")[0]
    for _ in range(KEPT):
        browser.ask(user("Hello"))
    assert "no longer kept" in browser.open(browser.url).texts("id", "difference")[0]


@pytest.mark.parametrize(
    ("recorded", "sent", "marks"),
    [
        ("the cats sat", "the cars sat", [("cats ", "cars ")]),
        ("one two", "one two three", [("two", "two three")]),
        ("a\nb", "a\n\nb", [("", "\n")]),
        (f"old {WORDS} end", f"much newer {WORDS} stop", [("old ", "much newer ")]),
        ("start. end", f"start. {'x' * 5000} end", [("", "x" * 1200)]),
    ],
    ids=["inside a word", "at the end", "white space", "two changes far apart", "a long insertion"],
)
def test_marks_cover_whole_words_and_nothing_that_only_the_cut_made(recorded, sent, marks):
    excerpt = Excerpt.of(Texts(Difference("task", 0, "the task"), recorded, sent), Secrets.of(Settings()), None)
    assert [(stretch.recorded, stretch.sent) for stretch in marked(excerpt) if stretch.differs] == marks


def test_a_divergence_opens_at_its_turn(browse):
    browser = browse(recorded := task("a", turns=30))
    browser.ask(*history(recorded, 25)[:-1], result("call_a_24", "returncode: 1\nok"))
    browser.open("./")
    page = browser.click("Turn 24: the result of bash")
    assert (page.texts("tag", "del"), page.texts("tag", "ins")) == (["0"], ["1"])
    assert page.texts("tag", "h3")[2:4] == ["Turn 24", "Turn 25"]


def test_each_difference_is_shown_at_its_own_turn(serve, load):
    schema = {"type": "object", "properties": {"command": {"type": "string"}}}
    turns = task("a", turns=30).turns
    recorded = Trajectory((replace(turns[0], tools=(BASH | {"parameters": schema},)), *turns[1:]), model="m")
    served, outputs = serve(recorded), {}

    def ask(number, schema, **new_outputs):
        outputs.update(new_outputs)
        messages = [
            result(m.call_id, f"returncode: 0\n{outputs[m.call_id]}") if m.call_id in outputs else m
            for m in history(recorded, number)
        ]
        tools = [{"type": "function", "function": BASH | {"parameters": schema}}]
        assert served.chat(messages, model="another", tools=tools).headers["x-replay-outcome"] == "hit"

    def opened(address):
        return load(f"{served.url}/{address}", served.http.get(f"/{address}").text)

    ask(2, schema, call_a_1="first change")
    ask(3, schema)  # nothing new
    ask(25, schema, call_a_24="second change")
    ask(26, schema | {"properties": {"command": {"type": "array"}}})
    status = opened("")
    links = [e["text"] for e in status.elements if "incident=" in e.get("href", "")]
    assert links == [
        "Turn 26: the parameters of the tool bash",
        "Turn 24: the result of bash",
        "Turn 2: the model",
        "Turn 1: the result of bash",
    ]
    schemas, second, model, first = status.texts("tag", "pre")
    assert re.search(r'(?s)recorded: .*"string".*request: .*"array"', schemas)
    assert ("second change" in second, "'another'" in model, "first change" in first) == (True,) * 3

    for link, number, marks in [
        (links[0], 26, [("string", "array")]),
        (links[1], 24, [("ok", "second change")]),
        (links[3], 1, [("m", "another"), ("ok", "first change")]),
    ]:
        page = opened(status.link(link))
        assert list(zip(page.texts("tag", "del"), page.texts("tag", "ins"), strict=True)) == marks
        card = next(e for e in page.elements if e.get("class", "").startswith("card turn"))
        assert (card["id"], card["class"]) == (f"index-{number}", "card turn nearest")


def test_no_cut_leaves_part_of_a_key(serve):
    ours, callers = "sk-" + "Q7" * 20, "sk-" + "Z9" * 20
    served = serve(trajectory(user(f"Use {ours} " * 200), turn(f"{ours} " * 400)), api_key=ours)
    headers = {"x-api-key": ours, "x-other-token": callers}
    served.chat([user(f"Use {ours} " * 100 + f"{callers} " * 200)], headers=headers)
    status = served.http.get("/", headers=headers).text
    recording = served.http.get(Page(status).link("Turn 0: "), headers=headers).text
    fields = served.http.get(Page(recording).link("all fields"), headers=headers).text
    assert Page(recording).texts("tag", "del")
    assert not re.search("Q7|Z9|sk-", status + recording + fields + served.http.get("/incidents", headers=headers).text)
