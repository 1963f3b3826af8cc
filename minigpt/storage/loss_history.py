"""A run's losses, step by step, as a table and a plot."""

import io
import struct
from pathlib import Path

import numpy as np

from minigpt.files import attach_path_to_errors, read_prefix, write_atomically

COLUMNS = ("step", "loss", "validation_loss", "lr", "gradient_norm", "loss_scale")
LOSS, VALIDATION_LOSS = 1, 2
TABLE, PLOT = "loss.csv", "loss.png"
_PLOT_CREATOR = "minigpt train"
# Up to 0.2.0 a plot names only Matplotlib as its creator. This is its PNG header: 840 by 480 pixels.
_UNSIGNED_PLOT_HEADER = b"IHDR" + struct.pack(">II", 840, 480)


def is_table_file(file: Path) -> bool:
    """Return True if `write_table` wrote the file."""
    return read_prefix(file).startswith(",".join(COLUMNS).encode() + b"\n")


def is_plot_file(file: Path) -> bool:
    """Return True if `write_plot` wrote the file."""
    prefix = read_prefix(file)
    if f"Software\0{_PLOT_CREATOR}".encode() in prefix:
        return True
    is_in_run_directory = file.with_name(TABLE).exists() or any(file.parent.glob("step-*.safetensors"))
    return is_in_run_directory and _UNSIGNED_PLOT_HEADER in prefix and b"Software\0Matplotlib" in prefix


def write_table(directory: Path, history: np.ndarray, written_row_count: int) -> None:
    """Append the rows after the first `written_row_count`, so that a save's cost does not grow."""
    lines = io.BytesIO()
    formats = ["%d"] + ["%.6g"] * (len(COLUMNS) - 1)
    np.savetxt(
        lines,
        history[written_row_count:],
        formats,
        ",",
        header="" if written_row_count else ",".join(COLUMNS),
        comments="",
    )
    table = lines.getvalue().replace(b"nan", b"")  # most steps have no validation
    if not written_row_count:
        write_atomically(directory / TABLE, table)
        return
    with attach_path_to_errors(directory / TABLE), (directory / TABLE).open("ab") as file:
        file.write(table)


def write_plot(directory: Path, history: np.ndarray) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(history[:, 0], history[:, LOSS], linewidth=0.7, label="training batch")
    if len(validated := history[~np.isnan(history[:, VALIDATION_LOSS])]):
        axes.plot(validated[:, 0], validated[:, VALIDATION_LOSS], "o-", label="validation")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(image := io.BytesIO(), format="png", dpi=120, metadata={"Software": _PLOT_CREATOR})
    write_atomically(directory / PLOT, image.getvalue())
