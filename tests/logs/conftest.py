import pytest
from log_samples import read, write


@pytest.fixture
def runs_of(tmp_path):
    return lambda records, name="log.jsonl", **options: read(write(tmp_path / name, records), **options)[0]


@pytest.fixture
def run_of(runs_of):
    def only_run(records, name="log.jsonl", **options):
        (run,) = runs_of(records, name, **options)
        return run

    return only_run
