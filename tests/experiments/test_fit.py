"""`fit`, on runs that a known engine made."""

import random
import sys

import msgspec
import pytest
from support import ROOT, SHARED, result, trajectory, turn, user
from sweeping import cli

from replay_service.errors import UserError
from replay_service.experiments.bench.call import Sample
from replay_service.experiments.bench.results import Phase, results_of, times_of
from replay_service.experiments.fit.fitting import error_of
from replay_service.experiments.fit.runs import COLUMNS, Measured, read_runs
from replay_service.experiments.fit.simulation import simulate
from replay_service.pacing.engine import Work
from replay_service.pacing.engine_file import EngineSpec

HEADER = ",".join(COLUMNS) + "\n"
TIMES = {"step_ms": 20, "token_ms": 0.1, "context_ms": 0.0005, "arrival_ms": 5}


def csv_run(path, spec, rate):
    draws = random.Random(rate)
    sizes = [(draws.randint(100, 900), draws.randint(20, 80)) for _ in range(30)]
    asked = [Measured(Work([(n, size)], size, None, out), n / rate, 0, 0) for n, (size, out) in enumerate(sizes)]
    rows = [(r.start, r.work.prompt, r.work.output, r.first_token, r.duration) for r in simulate(spec, asked)]
    path.write_text(HEADER + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def sample(instance, turn, started, prompt, **fields):
    times = {"first_token_ms": 500, "end_to_end_ms": 1000, "completion_tokens": 2, "request_bytes": 1}
    return Sample(instance=instance, turn=turn, started=started, prompt_tokens=prompt, **times | fields)


def bench_file(path, *runs):
    quiet = {"started": 0, "ended": 0, "generator_cpu": 0, "generator_lag_ms": 0, "saturated": False, "errors": {}}
    phases = [Phase(kind="run", sessions=1, times=times_of(run), samples=run, **quiet) for run in runs]
    path.write_bytes(msgspec.json.encode(results_of(phases, 1)))
    return path


@pytest.mark.parametrize("limit", [{"pool_tokens": 3000}, {"max_sequences": 4}], ids=str)
def test_it_finds_the_limit_and_predicts_a_load_that_it_has_not_seen(tmp_path, limit):
    real = EngineSpec(**{"pool_tokens": 10**6, **TIMES, **limit})
    light, heavy, unseen = (csv_run(tmp_path / f"{rate}.csv", real, rate) for rate in (1, 8, 12))
    _, printed = cli("fit", light, heavy, "-o", tmp_path / "engine.toml", "--check", unseen)
    fitted = EngineSpec.read(tmp_path / "engine.toml")
    assert {key: getattr(fitted, key) for key in limit} == pytest.approx(limit, rel=0.1)
    assert error_of(fitted, read_runs(unseen, print)) < 0.1
    assert [row.split("%")[-1].strip() for row in printed.splitlines()[1:4]] == [
        "fitted",
        "fitted, saturated",
        "predicted, saturated",
    ]
    assert "saturation" not in printed


def test_it_says_when_no_run_reached_saturation_and_keeps_a_given_limit(tmp_path):
    light = csv_run(tmp_path / "1.csv", EngineSpec(pool_tokens=3000, **TIMES), 1)
    _, printed = cli("fit", light, "-o", output := tmp_path / "engine.toml", "--pool-tokens", 3000)
    assert all("No run reached saturation" in text for text in (printed, output.read_text()))
    assert EngineSpec.read(output).pool_tokens == 3000


def test_only_fitting_needs_scipy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    (engine := tmp_path / "engine.toml").write_text(EngineSpec(pool_tokens=99, step_ms=100).text())
    (run := tmp_path / "run.csv").write_text(HEADER + "0,10,3,0.2,0.3\n")
    row = cli("fit", run, "--engine", engine)[1].splitlines()[1]
    assert row.split()[1:] == ["200.0", "100.0", "-50%", "50.0", "100.0", "+100%", "predicted"]
    with pytest.raises(UserError, match=r"replay-service\[fit\]"):
        cli("fit", run, "-o", engine)
    with pytest.raises(UserError, match="is no engine file, so it is not replaced"):
        cli("fit", run, "-o", run)


def test_a_session_waits_for_the_engines_reply_and_finds_its_earlier_turn_cached(tmp_path):
    calls = [sample("a", 0, 10, 100), sample("a", 1, 13, 130), sample("a", 2, 14, 50), sample("b", 0, 15, 100)]
    warnings = []
    (run,) = read_runs(
        bench_file(tmp_path / "b.json", calls, [sample("a", 0, 0, 1, error="HTTP 500")]), warnings.append
    )
    assert "run 2, 1 at a time is left out" in warnings[0]
    simulated = simulate(EngineSpec(pool_tokens=999, step_ms=1000, token_ms=100), run.requests)
    assert [each.first_token for each in simulated] == pytest.approx([11, 4, 6, 11])  # the third was compacted
    assert [each.start for each in simulated] == pytest.approx([0, 12.1 + 2, 14.1 + 5.1, 19.2 + 7.1])


def test_it_reads_what_bench_writes(serve, tmp_path):
    server = serve(trajectory(user("# Task: a"), turn("one two", "c"), result("c"), turn("three four")))
    options = "--concurrent-sessions=2", "--runs=1", "--warmups=0", "--json"
    (path := tmp_path / "b.json").write_text(cli("bench", tmp_path / "store.jsonl", "--url", server.url, *options)[1])
    (run,) = read_runs(path, print)
    assert sorted(each.follows is None for each in run.requests) == [False, False, True, True]
    assert {(each.work.prompt, each.work.output) for each in run.requests} == {(100, 10)}


def test_a_csv_file_reads_the_same_as_a_spreadsheet_saves_it(tmp_path):
    saved = "\ufeffMy run\r\nNote;Duration;First token;Output tokens;Prompt tokens;Start\r\n"
    saved += '"x";2;1;3.0;4;9\r\n;;;;;\r\ny;6;5;7;8;0\r\n'
    (path := tmp_path / "run.csv").write_bytes(saved.encode())
    (run,) = read_runs(path, print)
    assert [(r.start, r.work.prompt, r.work.output, r.first_token, r.duration) for r in run.requests] == [
        (0, 8, 7, 5, 6),
        (9, 4, 3, 1, 2),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must name the column `start`"),
        (HEADER, "nothing to fit"),
        (HEADER + "0,1,2,0,5,1,5", "line 2: there are 7 cells"),
        (HEADER + "0,1.200,2,1,2", "line 2: `prompt_tokens` is '1.200'"),
        (HEADER + "0,1.000,2,1,2", "line 2: `prompt_tokens` is '1.000'"),
        (HEADER + "0,1,2,nan,2", "`first_token` is 'nan'"),
        (HEADER + "0,1,0,1,2", "from 1 to"),
        (HEADER + "0,1,2,3,2", "within the duration"),
        ('{"format": "replay-service-bench", "version": 2}', "version 2 is newer"),
        ('{"a": 1}', "not a replay-service-bench file"),
    ],
)
def test_a_wrong_run_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "run").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_runs(path, print)


@pytest.mark.skipif(not (SHARED / "engine").is_dir(), reason="the measured runs are not here")
def test_the_example_predicts_a_real_run_that_it_was_not_fitted_on():
    _, printed = cli("fit", SHARED / "engine/llama-70b/rate-1.csv", "--engine", ROOT / "docs/example/llama-70b.toml")
    first_token, gap = (abs(int(cell[:-1])) for cell in printed.split() if cell.endswith("%"))
    assert first_token <= 25
    assert gap <= 10
