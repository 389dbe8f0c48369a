"""The `seawall` command."""

import sys
from typing import Annotated

import typer

from seawall.cli import auditing, results, training
from seawall.cli.printing import show
from seawall.runtime.errors import InputError, TrainingError
from seawall.runtime.version import __version__

BAD_INPUT, FAILED = 2, 1

app = typer.Typer(
    help="Train image classifiers that resist adversarial attacks, and find out how robust any classifier really is.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    training.demo,
    training.train,
    auditing.audit,
    results.predict,
    results.compare,
    results.verify,
    results.export,
    training.reproduce,
    training.codes,
    training.recipes,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"seawall {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="seawall")
    except (InputError, TrainingError, OSError) as error:
        show(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
