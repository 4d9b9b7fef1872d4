"""What keeps an agent, an API and an option each in one place."""

import ast
import runpy
from collections import Counter

import pytest
import typer
from support import ROOT

from replay_service.cli import app
from replay_service.errors import UserError
from replay_service.settings import OPTIONS, Settings, options_of


def test_the_charts_schema_is_up_to_date():
    script = runpy.run_path(str(ROOT / "helm/update_schema.py"))
    written = script["SCHEMA"].read_text()
    assert script["updated"](written) == written, "run helm/update_schema.py"


def test_each_command_takes_its_declared_options_from_the_environment_too():
    commands = typer.main.get_command(app).commands
    assert {name for declared in OPTIONS.values() for name in declared.option.commands.split()} <= set(commands)
    for name, command in commands.items():
        variables = {parameter.name: parameter.envvar for parameter in command.params}
        assert {declared.name: declared.variable for declared in options_of(name)}.items() <= variables.items()


def test_options_are_taken_as_people_type_them_and_checked():
    settings = Settings.of(task="a*", inter_token_time="5", journal="j", fault=["cut=0.5"], tokenizer=None)
    assert (settings.task, settings.inter_token_time, settings.journal.name) == (("a*",), 5, "j")
    for wrong in ({"on_miss": "shrug"}, {"jitter": 2}, {"speed": 0}, {"seed": "x"}, {"no_such": 1}):
        with pytest.raises(UserError, match="--" + next(iter(wrong)).replace("_", "-")):
            Settings.of(**wrong)


def test_no_two_classes_share_a_name():
    modules = [ast.parse(path.read_text()) for path in (ROOT / "replay_service").rglob("*.py")]
    names = Counter(node.name.lstrip("_") for m in modules for node in m.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
