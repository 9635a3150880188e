"""Choose the files of one split, or stop where that is in doubt."""

from collections.abc import Collection, Mapping

from shardmill.pipelines.sources.formats.choose import may_be_archive
from shardmill.pipelines.sources.selection.split_names import Split, looks_held_out
from shardmill.pipelines.sources.selection.wanted import ALL, TRAIN, Wanted, excluding, flag
from shardmill.schemas.errors import SourceError
from shardmill.schemas.quantities import first_few


def other_splits(
    paths: Collection[str], splits: Mapping[str, Split], wanted: Wanted, place: str
) -> list[str]:
    """The files that are not of the wanted split."""
    if wanted.split == TRAIN:
        return _held_out(paths, splits, wanted, place)
    chosen = {path for path, split in splits.items() if split.name == wanted.split}
    # An archive may have the split inside.
    chosen = chosen or {path for path in paths if path not in splits and may_be_archive(path)}
    if paths and not chosen:
        raise _no_such_split(place, wanted, {split.name for split in splits.values()} or {TRAIN})
    return [path for path in paths if path not in chosen]


def _held_out(paths: Collection[str], splits: Mapping[str, Split], wanted: Wanted, place: str) -> list[str]:
    held_out = [path for path in paths if path in splits and splits[path].name != TRAIN]
    if not held_out or (wanted.own_patterns and all(map(looks_held_out, wanted.own_patterns))):
        return []
    if len(held_out) == len(paths):
        raise _no_such_split(place, wanted, {split.name for split in splits.values()})
    if doubtful := [path for path in held_out if not splits[path].is_certain]:
        certain = excluding((path for path in held_out if splits[path].is_certain), paths)
        raise SourceError(
            f"{place} has files that look held out, but not beside others for training: "
            f"{first_few(doubtful)}.\n"
            "Reading them may train on a test set, and passing over them may lose a part of the corpus.\n"
            f"To leave them out: {excluding(doubtful, paths)}\n"
            f"To train on them: {_reading_all(wanted, certain)}"
        )
    if loose := [path for path in paths if path not in splits]:
        raise SourceError(
            f"{place} has files of no split, {first_few(loose)}, beside the held-out {first_few(held_out)}.\n"
            "They may be more training data, or hold a copy of the held-out texts.\n"
            f"To leave them out: {excluding(loose, paths)}\n"
            f"If they hold none, to train on them too: {excluding(held_out, paths)}"
        )
    return held_out


def _reading_all(wanted: Wanted, exceptions: str = "") -> str:
    return " ".join(filter(None, [flag("split", ALL), exceptions, wanted.held_out_flags]))


def _no_such_split(place: str, wanted: Wanted, names: Collection[str]) -> SourceError:
    choices = " or ".join(flag("split", name) for name in sorted(names))
    return SourceError(
        f"{place} has no split {wanted.split!r}. Choose {choices}; or, to read everything, "
        f"{_reading_all(wanted)}"
    )


def refuse_mixed_splits(names: Collection[str], splits: Mapping[str, Split]) -> None:
    """For the paths that the user gave one by one. The shell may have made them of a glob."""
    held_out = [name for name in names if name in splits and splits[name].name != TRAIN]
    if held_out and len(held_out) < len(splits):
        raise SourceError(
            f"the corpus has {first_few(held_out)}, named as held-out data, beside training data.\n"
            "A test set would be trained on. Give only the training data, or, to read all of it, pass "
            f"{flag('split', ALL)}"
        )
