"""No command destroys a file that the user did not give up."""

import os
import stat

import pytest
from support import history, serving, store, task
from sweeping import cli
from typer.testing import CliRunner

from replay_service.cli import app
from replay_service.errors import UserError
from replay_service.files.atomic import write_whole


def import_to(path, *options):
    source = store(path.parent / "source.jsonl", task("new"))
    return str(CliRunner().invoke(app, ["import", str(source), "-o", str(path), *options]).exception or "")


@pytest.mark.parametrize("layout", [[], ["--readable"]])
def test_import_replaces_a_file_only_with_force_and_keeps_its_mode_and_link(tmp_path, layout):
    path, link = store(tmp_path / "old.jsonl", task("old")), tmp_path / "link.jsonl"
    path.chmod(0o600)
    link.symlink_to(path.name)
    before = path.read_bytes()
    assert "--force" in import_to(link, *layout) and path.read_bytes() == before
    assert import_to(link, "--force", *layout) == ""
    assert link.is_symlink() and "new done" in path.read_text() and stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("readable", [False, True])
def test_a_file_that_a_recorder_holds_is_never_replaced(tmp_path, readable):
    run, path = task("paid"), tmp_path / "run.jsonl"
    path.touch(0o600)
    with (
        serving(store(tmp_path / "model.jsonl", run)) as model,
        serving(upstream=model.url, output=path, readable=readable) as server,
    ):
        server.chat(history(run, 0))
        assert "another process is recording" in import_to(path, "--force")
        server.chat(history(run, 1)).raise_for_status()
    assert "paid step 0" in path.read_text() and "paid step 1" in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("command", ["report", "compare"])
def test_a_page_replaces_only_a_page(tmp_path, command):
    run, page = task("a", reward=1.0), tmp_path / "page.html"
    with serving(recordings := store(tmp_path / "a.jsonl", run), journal=tmp_path / "journal") as served:
        served.chat(history(run, 0))
    arguments = command, *([tmp_path / "journal"] if command == "report" else [recordings] * 2), "--html", page
    for kept in b"My notes on <html>", recordings.read_bytes(), b"\xff\x00":
        page.write_bytes(kept)
        with pytest.raises(UserError, match="not HTML"):
            cli(*arguments)
        assert page.read_bytes() == kept
    for replaced in b"", b"\xef\xbb\xbf\r\n<!DOCTYPE html>old":
        page.write_bytes(replaced)
        assert (cli(*arguments)[0], cli(*arguments)[0]) == (0, 0)
        assert b"<h1>" in page.read_bytes()


def test_a_file_that_appears_during_the_work_stays(tmp_path):
    path = tmp_path / "a"

    def chunks():
        path.write_text("theirs")
        yield b"ours"

    with pytest.raises(UserError, match="exists"):
        write_whole(path, chunks(), "none")
    assert path.read_text() == "theirs"


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    assert "not a regular file" in import_to(path, "--force") and path.is_fifo()
