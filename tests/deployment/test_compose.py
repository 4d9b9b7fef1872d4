"""What `docker-compose config` checks, and what it lets through."""

from pathlib import Path

import pytest
import typer
import yaml
from deployment_tools import compose, run
from support import ROOT

from replay_service.cli.serving import serve
from replay_service.settings import Settings

pytestmark = pytest.mark.deployment


def test_with_no_profile_only_the_service_starts():
    assert run("docker-compose", "config", "--services") == "replay\n"


def test_every_mounted_file_exists():
    volumes = [volume for service in compose().values() for volume in service["volumes"] if volume["type"] == "bind"]
    assert volumes
    assert [volume["source"] for volume in volumes if not Path(volume["source"]).exists()] == []


def test_ports_stay_on_loopback_unless_asked():
    def published(**variables):
        ports = [port for service in compose(**variables).values() for port in service.get("ports", ())]
        return {f"{port['host_ip']}:{port['published']}" for port in ports}

    monitoring = {"127.0.0.1:9090", "127.0.0.1:3000"}
    assert published() == {"127.0.0.1:9100", *monitoring}
    assert published(PUBLISH_ADDRESS="0.0.0.0", PUBLISH_PORT="8000") == {"0.0.0.0:8000", *monitoring}


def test_the_service_knows_every_variable_and_has_time_to_drain():
    app = typer.Typer(add_completion=False)
    app.command()(serve)
    replay = compose()["replay"]
    assert set(replay["environment"]) <= {option.envvar for option in typer.main.get_command(app).params}
    assert int(replay["stop_grace_period"].removesuffix("s")) > Settings().shutdown_grace


def test_it_can_run_as_the_owner_of_private_logs_with_a_catalog_of_their_own():
    usual, own = compose()["replay"], compose(RUN_AS="1000:1000")["replay"]
    assert (usual["user"], own["user"]) == ("10001:10001", "1000:1000")
    assert usual["environment"]["REPLAY_CATALOG"] != own["environment"]["REPLAY_CATALOG"]


def test_prometheus_accepts_its_files_as_they_are_mounted(tmp_path):
    for volume in compose()["prometheus"]["volumes"]:
        (tmp_path / Path(volume["target"]).name).write_bytes(Path(volume["source"]).read_bytes())
    assert "6 rules found" in run("promtool", "check", "config", tmp_path / "prometheus.yml")


def test_grafana_looks_where_the_dashboard_is_mounted():
    grafana = compose()["grafana"]
    (dashboard,) = [volume["target"] for volume in grafana["volumes"] if volume["source"].endswith(".json")]
    (provider,) = yaml.safe_load((ROOT / "deploy/grafana/dashboards.yml").read_text())["providers"]
    assert Path(dashboard).parent == Path(provider["options"]["path"])
    assert grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"] == dashboard
