"""The options that select part of an input, such as inputBlocks. They mean the same in every catalogue."""

from collections.abc import Collection, Iterable

from worker.api import (
    DataFile,
    DataRequest,
    Dataset,
    Found,
    Refuse,
    Settings,
    file_names,
    quoted,
    replace,
    some_of,
)


def user_file_names(data: DataRequest) -> tuple[list[str], list[str]]:
    """Return userInputFiles without blank lines, padding and repeats, and any warnings."""
    names = [name for line in data.user_files if (name := line.strip())]
    if data.user_files and not names:
        raise Refuse("Data.userInputFiles has only blank names.", "no_jobs")
    for name in names:
        if fault := file_names.fault_of(name):
            raise Refuse(f"Data.userInputFiles: {quoted(name, 200)} {fault}.")
    unique, repeats = file_names.each_once(names, "Data.userInputFiles")
    warning = (
        f"Data.userInputFiles repeats {len(repeats)} name(s): {some_of(repeats, 3)}. Each file is read once."
    )
    return unique, [warning] * bool(repeats)


def chosen_blocks(data: DataRequest, known: Iterable[str]) -> list[str]:
    """Return the blocks that Data.inputBlocks selects, by their full names or by the part after the '#'."""
    blocks = sorted(set(known))
    wanted = {name.strip() for name in data.blocks}
    if not wanted:
        return blocks
    spellings = {block: {block, block.rpartition("#")[2]} for block in blocks}
    if unknown := wanted.difference(*spellings.values()):
        raise Refuse(f"Data.inputBlocks names blocks that the input does not have: {some_of(unknown)}.")
    for name in sorted(wanted.difference(blocks)):
        if len(fitting := [block for block in blocks if name in spellings[block]]) > 1:
            raise Refuse(f"In Data.inputBlocks, {quoted(name)} fits {some_of(fitting)}. Give the full name.")
    return [block for block in blocks if spellings[block] & wanted]


def chosen_files(data: DataRequest, files: list[DataFile]) -> Found:
    """Keep the files that userInputFiles names, if it names any."""
    names, warnings = user_file_names(data)
    if not names:
        return Found(Dataset(files=files))
    by_name = {file.lfn: file for file in files}
    if unknown := [name for name in names if name not in by_name]:
        raise Refuse(
            f"Data.userInputFiles names files that the input does not have: {some_of(unknown)}."
            + _without_prefix(unknown, by_name)
        )
    return Found(Dataset(files=[by_name[name] for name in names]), warnings)


def _without_prefix(unknown: list[str], known: Collection[str]) -> str:
    """Return advice if the user wrote root://host//store/... for a file that the input calls /store/..."""
    for name in unknown:
        if (lfn := "".join(name.partition("/store/")[1:])) in known:
            return (
                f" Write them as the input does, like {lfn}, or give Data.userInputFiles as the only input."
            )
    return ""


def in_blocks(found: Found, blocks: Iterable[str]) -> Found:
    wanted = set(blocks)
    outside = {file.lfn for file in found.dataset.files if file.block not in wanted}
    return without(found, outside, "of Data.userInputFiles outside Data.inputBlocks")


def without(found: Found, names: Collection[str], why: str) -> Found:
    """Drop the named files with a warning, or refuse the task if none is left.

    `why` completes the phrase "Skipped 3 files ...".
    """
    kept = [file for file in found.dataset.files if file.lfn not in names]
    dropped = [file.lfn for file in found.dataset.files if file.lfn in names]
    if not dropped:
        return found
    if not kept:
        raise Refuse(f"The input has only files {why}: {some_of(dropped, 3)}.", "no_jobs")
    warning = f"Skipped {len(dropped)} file(s) {why}: {some_of(dropped, 3)}."
    return Found(replace(found.dataset, files=kept), [*found.warnings, warning])


def files_without_parents(files: Iterable[DataFile]) -> dict[str, str]:
    why = "without parents, which Data.useParent asks for"
    return {file.lfn: why for file in files if not file.parents and file.sites != ()}


def files_without_lumis(
    data: DataRequest, files: Collection[DataFile], empty: Collection[str]
) -> dict[str, str]:
    """Return the files that cannot be read because they have no lumis, each with that reason.

    The files in `empty` have no events, so nothing is lost with them. If no file has lumis, none is
    returned, because the splitter then refuses the task.
    """
    by_lumi = data.splits_by_lumi or data.lumi_mask is not None or data.run_ranges
    if not (by_lumi and any(file.lumis for file in files)):
        return {}
    why = "without lumis, which only FileBased splitting without lumiMask and runRange can read"
    return {file.lfn: why for file in files if not file.lumis and file.lfn not in empty and file.sites != ()}


def without_dataset(data: DataRequest, settings: Settings) -> list[str]:
    """Refuse the options that need a dataset. A user's own pool only warns, so a task can be tried there."""
    options = {
        "inputBlocks": data.blocks,
        "useParent": data.use_parent,
        "secondaryInputDataset": data.secondary_dataset,
    }
    ignored = [
        f"Data.{key} has no effect: it needs Data.inputDataset." for key, value in options.items() if value
    ]
    if ignored and not settings.is_personal:
        raise Refuse(" ".join([*ignored, "Name the dataset, or remove what needs it."]))
    return ignored


def refuse_options(source: str, **options: object) -> None:
    for name, value in options.items():
        if value:
            raise Refuse(f"Data.{name} cannot be used with {source}.")
