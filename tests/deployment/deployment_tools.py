"""Runs the tools and the images that `.ci/deployment` installs and builds."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import yaml
from support import ROOT

TOOLS = ROOT / ".tools/deployment"
CHART = ROOT / "helm"
_FOLDERS = ("conda/bin", "debian/usr/bin", "debian/usr/sbin", "hadolint/bin")
# Nothing else is inherited, so that no tool finds the caller's cluster, proxy or REPLAY_ settings.
ENVIRONMENT = {
    "PATH": os.pathsep.join([*(str(TOOLS / folder) for folder in _FOLDERS), os.environ["PATH"]]),
    "HOME": str(TOOLS / "home"),
    "BUILDAH_ISOLATION": "chroot",
    "CONTAINERS_STORAGE_CONF": str(TOOLS / "storage.conf"),
}

# nginx tries the other replica only when it cannot connect: it never sends a POST twice.
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 2048; }}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream replicas {{ server {0}; server {1}; }}
    server {{
        listen 127.0.0.1:{port};
        client_max_body_size 64m;
        location / {{
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_buffering off;
            proxy_read_timeout 1h;
            add_header X-Replica $upstream_addr always;
        }}
    }}
}}
"""


def attempt(*command, stdin="", env=None):
    variables = {**ENVIRONMENT, **(env or {})}
    return subprocess.run(command, input=stdin, env=variables, cwd=ROOT, capture_output=True, text=True, timeout=120)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def background(log, *command):
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        ) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def wait_for_200(url, process, log, **options):
    deadline = time.monotonic() + 90
    with httpx.Client(trust_env=False, verify=False, **options) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(url).status_code == 200:
                    return
            time.sleep(0.1)
    raise AssertionError(f"{url} never answered:\n{log.read_text()[-3000:]}")


def compose(**variables):
    """The services, with every profile on."""
    return json.loads(run("docker-compose", "--profile", "*", "config", "--format", "json", env=variables))["services"]


def template(values, release="test"):
    return attempt("helm", "template", release, CHART, "--namespace", "replay", "-f", "-", stdin=json.dumps(values))


def rendered(values, release="test"):
    done = template(values, release)
    assert done.returncode == 0, done.stderr
    return [document for document in yaml.safe_load_all(done.stdout) if document]


def only(documents, kind):
    (found,) = [document for document in documents if document["kind"] == kind]
    return found


def pod(values):
    return only(rendered(values), "Deployment")["spec"]["template"]
