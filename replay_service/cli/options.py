"""Gives a command the options that `settings` declares for it. Each is also an environment variable."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from replay_service.settings import OPTIONS, DeclaredOption, flag_of, options_of

Command = TypeVar("Command", bound=Callable[..., None])


def with_options(
    command: str, required: tuple[str, ...] = (), also: tuple[str, ...] = (), **defaults: Any
) -> Callable[[Command], Command]:
    """The decorated function receives them as `**options`, and `also` those of these names."""

    def decorate(function: Command) -> Command:
        own = [p for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
        taken = [*options_of(command), *(OPTIONS[name] for name in also)]
        parameters = [*own, *(_parameter(declared, declared.name in required) for declared in taken)]
        parameters = [p.replace(default=defaults.get(p.name, p.default)) for p in parameters]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return function

    return decorate


def _parameter(declared: DeclaredOption, required: bool) -> inspect.Parameter:
    option, flag = declared.option, flag_of(declared.name)
    described = typer.Option(
        f"{flag}/--no-{flag[2:]}" if option.negatable else flag,
        *filter(None, [option.short]),
        help=option.help,
        metavar=option.metavar,
        min=option.minimum,
        max=option.maximum,
        envvar=declared.variable,
        show_envvar=False,
    )
    kind: Any = list[str] | None if declared.repeatable else declared.kind
    default = inspect.Parameter.empty if required else None if declared.repeatable else declared.default
    annotation = Annotated[kind, described]
    return inspect.Parameter(declared.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
