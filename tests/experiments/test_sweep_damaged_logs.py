import pytest
from support import task
from sweeping import AGENT, Workplace, counts

from replay_service.errors import UserError

HARNESS = [*AGENT, "--job"]


def test_a_sweep_skips_a_damaged_file_when_asked_and_so_does_its_resume(tmp_path, capsys):
    place = Workplace(tmp_path, task("a"), task("b"), plan={"b": "crash"})
    (killed := tmp_path / "killed.traj.json").write_text('{\n  "info": {\n    "model_stats": {\n      "api_c')
    with pytest.raises(UserError, match=r"killed\.traj\.json:4: .*--skip-damaged"):
        place.sweep(killed, "--job", command=HARNESS)
    place.sweep(killed, "--job", "--skip-damaged", command=HARNESS)
    assert "1 skipped" in capsys.readouterr().err
    place.plan({})
    status, output = place.resume()
    assert (status, output.count("reruns:   passed")) == (0, 1)
    assert [name for name, _ in place.noted("started")] == ["a", "b", "b"]
    assert counts(place.report())[0][:3] == (1, 1, 2)  # the first run of `b` still counts for its level
