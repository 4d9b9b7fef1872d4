import gc
import os
import sys
from contextlib import ExitStack

import pytest
from hypothesis import settings
from log_samples import read, write
from support import HAS_DIRECT, TRANSPORT, serving, store

# Tests start the command many times. Without bytecode, each start compiles all the libraries that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

os.environ.pop("CI", None)  # with it, no test would record

# LiteLLM fetches these two when it is imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The SDKs have very many objects, which every full collection would visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", params=["direct", "asgi"])
def transport(request):
    """Runs a module's tests once on each transport."""
    if request.param == "direct" and not HAS_DIRECT:
        pytest.skip("the direct transport does not know this uvicorn")
    TRANSPORT["direct"] = request.param == "direct"
    yield request.param
    TRANSPORT["direct"] = True


@pytest.fixture
def serve(tmp_path):
    """Starts a server on the given trajectories."""
    with ExitStack() as servers:

        def start(*trajectories, **options):
            return servers.enter_context(serving(store(tmp_path / "store.jsonl", *trajectories), **options))

        yield start


@pytest.fixture
def runs_of(tmp_path):
    return lambda records, name="log.jsonl", **options: read(write(tmp_path / name, records), **options)[0]


@pytest.fixture
def run_of(runs_of):
    def only_run(records, name="log.jsonl", **options):
        (run,) = runs_of(records, name, **options)
        return run

    return only_run
