"""Takes a case's files to another host, where they keep their paths under a temporary root."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bench.runner import git
from bench.runner.source import PROJECT_ROOT, Source, Variant, get_target_file
from bench.schema.case import Case
from bench.storage import case_files, paths
from bench.workloads import user_target
from minigpt.errors import UsageError

MAX_BYTES = 64 * 2**20
Files = dict[Path, bytes]


def make_portable(variant: Variant, original: Case) -> Variant:
    """Return `variant` with absolute paths, less what a host has itself: this project, and hub models."""
    case = case_files.resolve_case(variant.case)
    if case.target:
        case = replace(case, target=f"{get_target_file(case)}:{user_target.split_target(case.target)[1]}")
    if original.model.startswith(paths.HUB_PREFIX):
        case = replace(case, model=original.model)
    import_paths = tuple(path for path in variant.source.import_paths if path != PROJECT_ROOT)
    return Variant(case, Source(import_paths, variant.source.working_directory or Path.cwd()))


def list_source_files(variant: Variant) -> list[Path]:
    """Return the Python files that a portable `variant` can import, except those that git ignores."""
    target = [get_target_file(variant.case)] if variant.case.target else []
    files = dict.fromkeys(target)
    for directory in dict.fromkeys([*(file.parent for file in target), *variant.source.import_paths]):
        listing = git.query_git(directory, "ls-files", "-z", "-co", "--exclude-standard", "--", "*.py")
        candidates = [directory / name for name in git.split_paths(listing)] or directory.rglob("*.py")
        files |= dict.fromkeys(x for x in candidates if not paths.is_library_path(x.relative_to(directory)))
    return [file for file in files if file.is_file()]


def collect_files(variants: Iterable[Variant]) -> Files:
    files: dict[Path, None] = {}
    for variant in {
        (x.case.target, x.case.model, x.case.text, x.case.schedules, x.source): x for x in variants
    }.values():
        case = variant.case
        files |= dict.fromkeys(
            [*list_source_files(variant), *map(Path, filter(None, (case.text, case.schedules)))]
        )
        if Path(case.model).is_absolute():
            files |= dict.fromkeys(file for file in Path(case.model).iterdir() if file.is_file())
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        largest = max(files, key=lambda file: file.stat().st_size)
        raise UsageError(
            f"the cases need {size / 2**20:,.0f} MiB of files, most of all {largest}, and a "
            f"cluster run sends at most {MAX_BYTES // 2**20}; use a shorter --text, or a hub id for --model"
        )
    return {file: file.read_bytes() for file in files}


def write_files(files: Files, root: Path) -> None:
    for path, content in files.items():
        (file := _move_path(path, root)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)


def move_variant(variant: Variant, root: Path) -> Variant:
    """Return a portable `variant` as it runs on the files under `root`."""
    case, source = variant
    moved = {
        name: str(_move_path(Path(path), root))
        for name in ("model", "text", "schedules", "target")
        if Path(path := getattr(case, name)).is_absolute()
    }
    assert source.working_directory
    (working_directory := _move_path(source.working_directory, root)).mkdir(parents=True, exist_ok=True)
    import_paths = (*(_move_path(path, root) for path in source.import_paths), PROJECT_ROOT)
    return Variant(replace(case, **moved), Source(import_paths, working_directory))  # type: ignore[arg-type]


def _move_path(path: Path, root: Path) -> Path:
    return root / path.relative_to(path.anchor)
