"""`sweep --engine`."""

import shutil

import pytest
from support import task
from sweeping import Workplace

from replay_service.errors import UserError
from replay_service.pacing.engine_file import EngineSpec


def test_a_sweep_is_paced_by_its_engine_and_resumes_only_with_the_same(tmp_path):
    place, engine = Workplace(tmp_path, task("a")), tmp_path / "engine.toml"
    engine.write_text(EngineSpec(pool_tokens=99, step_ms=1).text())  # too small for the prompt
    place.sweep("--engine=engine.toml", "--concurrency-sweep=1")
    report = place.report()
    assert "pool_tokens 99, step_ms 1.0" in report["pace"]
    assert report["levels"][0]["passed"] == 0
    assert any("larger than the engine's pool_tokens" in note for note in report["notes"])

    shutil.rmtree(place.out / "levels")
    engine.write_text(EngineSpec(pool_tokens=100, step_ms=1).text())
    with pytest.raises(UserError, match=r"engine\.toml has changed"):
        place.resume()
