"""The chart, against a real kube-apiserver. There is no kubelet, so no pod runs."""

import base64
import secrets
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from deployment_tools import CHART, attempt, background, free_ports, only, pod, rendered, run, template, wait_for_200
from support import DEMO

pytestmark = pytest.mark.deployment

HERE = Path(__file__).parent
EVERYTHING = yaml.safe_load((HERE / "everything-on.yaml").read_text())
FETCH = {"image": "fetch:1", "command": ["fetch"], "volumeMounts": [{"name": "tokenizer", "mountPath": "/tokenizer"}]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The environment in which kubectl and helm reach it, in a namespace with the restricted policy."""
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    store, peer, api = free_ports(3)
    store, peer, url = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}", f"https://127.0.0.1:{api}"
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key", "2048")
    etcd = [
        *("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync", f"--initial-cluster=default={peer}"),
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
    ]
    apiserver = [
        *("kube-apiserver", f"--etcd-servers={store}", f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={api}"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
        *(f"--service-account-issuer={url}", f"--service-account-key-file={folder}/key"),
        f"--service-account-signing-key-file={folder}/key",
    ]
    with ExitStack() as cleanup:
        cleanup.enter_context(background(folder / "etcd.log", *etcd))
        process = cleanup.enter_context(background(folder / "api.log", *apiserver))
        wait_for_200(f"{url}/readyz", process, folder / "api.log", headers={"authorization": f"Bearer {token}"})
        env = {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}
        for arguments in (
            f"config set-cluster test --server={url} --certificate-authority={folder}/apiserver.crt",
            f"config set-credentials test --token={token}",
            "config set-context test --cluster=test --user=test --namespace=replay",
            "config use-context test",
            "create namespace replay",
            # `enforce` judges only pods. `warn` judges a Deployment too, and the dry run fails on a warning.
            "label namespace replay pod-security.kubernetes.io/warn=restricted",
            f"apply -f {HERE}/operator-crds.yaml",
            "wait --for=condition=Established crd --all",
        ):
            run("kubectl", *arguments.split(), env=env)
        yield env


def dry_run(cluster, values, release="test"):
    command = ["kubectl", "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"]
    return attempt(*command, stdin=yaml.safe_dump_all(rendered(values, release)), env=cluster)


@pytest.mark.parametrize(
    ("values", "objects"),
    [
        pytest.param({}, 2, id="defaults"),
        pytest.param({"catalog": {"existingClaim": "catalog"}}, 2, id="kept catalog"),
        pytest.param({"replicaCount": 2, "settings": {"deals": "redis://valkey"}}, 2, id="shared deal"),
        pytest.param({"replicaCount": 2, "settings": {"on-repeat": "last"}}, 2, id="no deal"),
        pytest.param(EVERYTHING, 9, id="everything, claim"),
        pytest.param({**EVERYTHING, "trajectories": {"files": {"a.jsonl": DEMO.read_text()}}}, 10, id="files"),
        pytest.param({**EVERYTHING, "trajectories": {"initContainer": FETCH}}, 9, id="init container"),
        pytest.param(
            {**EVERYTHING, "trajectories": {"existingConfigMap": "logs"}, "apiKey": {"existingSecret": "key"}},
            8,
            id="existing ConfigMap and Secret",
        ),
    ],
)
def test_the_strict_dry_run_passes(cluster, values, objects):
    done = dry_run(cluster, values)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("created (server dry run)") == objects


def test_the_longest_release_name_fits(cluster):
    done = dry_run(cluster, {**EVERYTHING, "fullnameOverride": ""}, release="r" * 53)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"podSecurityContext": {"runAsUser": 0}}, "restricted"),
        ({"securityContext": {"readOnlyRoot": True}}, "unknown field"),
        ({"resources": {"limits": {"memory": "lots"}}}, "quantities"),
    ],
)
def test_the_dry_run_refuses_a_bad_pod(cluster, values, complaint):
    done = dry_run(cluster, values)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_lint_passes_and_everything_means_everything():
    run("helm", "lint", "--strict", CHART, "-f", HERE / "everything-on.yaml")
    assert set(EVERYTHING) == set(yaml.safe_load((CHART / "values.yaml").read_text()))


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replicas": 3}, "replicas"),
        ({"replicaCount": 2}, "settings.deals"),
        ({"autoscaling": {"enabled": True}}, "settings.deals"),
        ({**EVERYTHING, "catalog": {"existingClaim": "a"}}, "only one replica"),
        ({"service": {"port": 99999}}, "port"),
        ({"settings": {"inter-token-tim": 20}}, "inter-token-tim"),
        ({"settings": {"jitter": 2}}, "jitter"),
        ({"settings": {"speed": "fast"}}, "speed"),
        ({"settings": {"on-miss": "ignore"}}, "on-miss"),
        ({"trajectories": {"existingClaim": "a", "existingConfigMap": "b"}}, "only one of trajectories"),
        ({"apiKey": {"existingSecret": "a", "value": "b"}}, "only one of apiKey"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, complaint):
    done = template(values)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_values_work_as_typed_on_the_command_line():
    options = ["--set", "image.tag=20260101,settings.jitter=0.5", "--set-file", rf"trajectories.files.a\.jsonl={DEMO}"]
    documents = list(yaml.safe_load_all(run("helm", "template", "test", CHART, *options)))
    (container,) = only(documents, "Deployment")["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "replay-service:20260101"
    assert {"name": "REPLAY_JITTER", "value": "0.5"} in container["env"]
    assert base64.b64decode(only(documents, "ConfigMap")["binaryData"]["a.jsonl"]) == DEMO.read_bytes()


def test_the_termination_grace_covers_the_pause_and_the_drain():
    spec = pod({"preStopSeconds": 7, "settings": {"shutdown-grace": 100}})["spec"]
    assert spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "7"]
    assert spec["terminationGracePeriodSeconds"] > 107


def test_files_and_the_dashboard_arrive_unchanged():
    text = DEMO.read_text() + " é \r\n\n"
    files = only(rendered({"trajectories": {"files": {"a.jsonl": text}}}), "ConfigMap")
    assert base64.b64decode(files["binaryData"]["a.jsonl"]).decode() == text
    dashboard = only(rendered({"dashboard": {"enabled": True}}), "ConfigMap")
    assert dashboard["data"]["replay-service.json"] == (CHART / "files/dashboard.json").read_text()


def test_the_rules_watch_only_their_own_release(tmp_path):
    spec = only(rendered({"prometheusRule": {"enabled": True}}), "PrometheusRule")["spec"]
    for rule in spec["groups"][0]["rules"]:
        assert rule["expr"].count('{namespace="replay", job="test-replay-service"}') == rule["expr"].count("{") > 0
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(spec))
    run("promtool", "check", "rules", tmp_path / "rules.yml")


@pytest.mark.parametrize(
    "values",
    [
        lambda text: {"trajectories": {"files": {"a.jsonl": text}}, "settings": {"watch": False}},
        lambda text: {"trajectories": {"existingClaim": "logs", "revision": text}},
        lambda text: {"settings": {"tokenizer": text}},
        lambda text: {"apiKey": {"value": text}},
    ],
    ids=["files", "revision", "settings", "key"],
)
def test_a_changed_value_restarts_the_pods(values):
    assert pod(values("one")) == pod(values("one")) != pod(values("two"))


def test_changed_files_leave_a_watching_pod_alone():
    assert pod({"trajectories": {"files": {"a.jsonl": "one"}}}) == pod({"trajectories": {"files": {"a.jsonl": "two"}}})


def test_an_upgrade_restarts_the_pods_only_if_their_configmap_or_secret_changed(cluster):
    def upgrade():
        values = "trajectories.existingConfigMap=logs,apiKey.existingSecret=key,settings.watch=false"
        notes = run("helm", "upgrade", "--install", "live", CHART, "--set", values, env=cluster)
        assert "OPENAI_BASE_URL=http://live-replay-service.replay.svc:9100/v1" in notes
        return run("kubectl", "get", "deployment/live-replay-service", "-o=jsonpath={.spec.template}", env=cluster)

    run("kubectl", "create", "configmap", "logs", "--from-literal=a=one", env=cluster)
    run("kubectl", "create", "secret", "generic", "key", "--from-literal=api-key=one", env=cluster)
    first = upgrade()
    assert upgrade() == first
    run("kubectl", "patch", "configmap/logs", "-p", '{"data": {"a": "two"}}', env=cluster)
    assert (second := upgrade()) != first
    run("kubectl", "patch", "secret/key", "-p", '{"stringData": {"api-key": "two"}}', env=cluster)
    assert upgrade() != second
