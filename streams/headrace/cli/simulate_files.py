"""The files that `headrace simulate` writes."""

import csv
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from headrace.cli.spreadsheets import as_text
from headrace.errors import HeadraceError
from headrace.log.address import parse_address
from headrace.simulation import plots, runs
from headrace_schemas.commands import BindPod


def check_outputs(
    outputs: Mapping[str, Path | None], inputs: Mapping[str, Path | str | None], log: str | None
) -> None:
    taken = {flag: Path(file) for flag, file in inputs.items() if file}
    if log and isinstance(log_file := parse_address(log), Path):
        taken["--log"] = log_file
    for flag, path in outputs.items():
        if path is None:
            continue
        for other, file in taken.items():
            exist = path.exists() and file.exists()
            if path.samefile(file) if exist else path.resolve() == file.resolve():
                raise HeadraceError(f"{path} is also {other}", f"Give {flag} another file.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise HeadraceError(f"cannot write {path}", f"Give {flag} a writable file.")
        taken[flag] = path


@contextmanager
def _writing(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HeadraceError(
            f"cannot write {path}: {error.strerror}", f"Give {flag} a writable path."
        ) from None


def write_placements(path: Path, binds: Iterable[BindPod]) -> None:
    with _writing(path, "--placements"), path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("pod", "node", "gpus"))
        for bind in binds:
            name, cards = bind.pod.partition("/")[2], "|".join(map(str, bind.cards))
            writer.writerow((as_text(name), as_text(bind.node), cards))


def draw(path: Path, policy: str, run: runs.Run) -> None:
    title = f"{run.figures['pods']:,} pods on {run.figures['gpus']:,} GPUs, under {policy}"
    with _writing(path, "--plot"):
        if isinstance(curve := run.figures.get("allocation_at_demand"), dict):
            plots.draw_fill(path, title, {policy: curve})
        else:
            plots.draw_timed(path, title, run)
