"""`minigpt-bench report`."""

from pathlib import Path
from typing import Annotated

import typer

from bench.storage.output_directory import create_output_directory
from minigpt.errors import UsageError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run directories or results files.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where to write. By default one run is rebuilt in its own directory, "
            "and several go to a new directory under runs/.",
        ),
    ] = None,
) -> None:
    """Write the tables, plots and pages of one run, or merge several runs into one report."""
    from bench.report.writer import write_report
    from bench.storage import results_file

    def holds_run(directory: Path) -> bool:
        return directory.is_dir() and results_file.list_results_files(directory)[0].exists()

    if len(runs) == 1 and not out and (runs[0] / "tuning.json").exists() and not holds_run(runs[0]):
        from bench.report.tuning_summary import rebuild_tuning_files

        rebuild_tuning_files(runs[0])
        print(runs[0] / "tuning.md")
        return
    files = list(dict.fromkeys(x.resolve() for run in runs for x in results_file.list_results_files(run)))
    loaded = [results_file.read_run(file) for file in files]
    # A results file under another name, such as a saved baseline, has no run directory.
    run_directory = files[0].parent if len(files) == 1 and files[0].name == results_file.FILE_NAME else None
    if len(runs) == 1 and results_file.list_host_files(runs[0]):
        run_directory = runs[0].resolve()
    output_directory = out or run_directory or create_output_directory(None, "report")
    try:
        if holds_run(output_directory) and output_directory.resolve() != run_directory:
            raise UsageError(
                f"{output_directory} holds a run, whose own report would be lost; choose another --out"
            )
        output_directory.mkdir(parents=True, exist_ok=True)
        write_report(loaded, output_directory)
    except OSError as error:
        raise UsageError(f"cannot write to {output_directory}: {error.strerror}") from error
    print(output_directory / "report.html")
