"""Where `draft="auto"` looks, the best place first."""

import contextlib
import difflib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from forecheck.backends.protocol import ModelShape
from forecheck.checkpoints.gguf_choice import HEAD_PREFIXES
from forecheck.drafting.known_drafts import known_drafts, known_head
from forecheck.errors import ModelError
from forecheck.models.checkpoint import Checkpoint, open_draft
from forecheck.models.heads.files import HeadFiles

Opening = Callable[[], Checkpoint | HeadFiles]

_HEAD_WORD = re.compile(r"(^|[-_.])(mtp|assistant|dspark|dflash|eagle3)([-_.]|$)", re.IGNORECASE)
_MOST_OPENED = 8


def candidates(target: Checkpoint, shape: ModelShape, takes_heads: bool) -> Iterator[Opening]:
    """Each may raise a ModelError that says why it cannot be had, and so may the search itself at its end.

    A fault in the target's own files is raised at once.
    """
    return itertools.chain(_heads(target, target.own_head()) if takes_heads else (), _models(target, shape))


def _models(target: Checkpoint, shape: ModelShape) -> Iterator[Opening]:
    yield from (partial(open_draft, name) for name in known_drafts(target, shape))


def _heads(target: Checkpoint, own: Opening | None) -> Iterator[Opening]:
    if own:
        yield own
    yield from (partial(_same, head) for head in _beside(target))
    listed = (name for name in target.new_neighbours() if _file_name(name).startswith(HEAD_PREFIXES))
    yield from (partial(open_draft, name) for name in _likeliest_first(listed, target)[:1])
    if target.architecture.ships_head and not own:
        yield partial(_lacking, target)
    if name := known_head(target):
        yield partial(open_draft, name)


def _beside(target: Checkpoint) -> Iterator[HeadFiles]:
    """A folder may hold the heads of many models, so those that do not fit are passed over in silence."""
    folder = target.path.absolute().parent
    names: list[str] = []
    with contextlib.suppress(OSError):
        places = [folder, target.path] if target.path.is_dir() else [folder]
        paths = [path for place in places for path in place.iterdir() if _HEAD_WORD.search(path.name)]
        # A repository may keep its heads in a folder of their own.
        paths += [inner for path in paths if path.is_dir() for inner in path.glob("*.gguf")]
        paths = [path for path in paths if _may_belong(path.name.lower(), target)]
        names = [
            str(path)
            for path in paths
            if (path.suffix == ".gguf" and path.is_file()) or (path / "config.json").is_file()
        ]
    for name in _likeliest_first(names, target)[:_MOST_OPENED]:
        with contextlib.suppress(ModelError, OSError):
            if not Path(name).samefile(target.path) and isinstance(found := open_draft(name), HeadFiles):
                found.head_of(target.architecture)
                yield found


def _may_belong(file: str, target: Checkpoint) -> bool:
    """Any fine-tune's head would fit, so it must be named as llama.cpp names heads, or after the model."""
    own, theirs = (re.sub(r"[\W_]", "", _stem(name)) for name in (_HEAD_WORD.sub("-", file), target.path.name.lower()))
    return (file.startswith(HEAD_PREFIXES) and file.endswith(".gguf")) or own in theirs or theirs in own


def _likeliest_first(names: Iterable[str], target: Checkpoint) -> list[str]:
    """By how much of the target's name they have, then by their kind, and then the smaller format."""

    def rank(name: str) -> tuple[int, int, bool, str]:
        own = _file_name(name)
        match = difflib.SequenceMatcher(None, own, _stem(target.path.name.lower())).find_longest_match()
        kind = next((index for index, prefix in enumerate(HEAD_PREFIXES) if prefix[:-1] in own), 0)
        return -match.size, kind, not re.search(r"q[4-8]", own), own

    return sorted(names, key=rank)


def _stem(file: str) -> str:
    """Without its format."""
    return re.sub(r"[-_.](ud-)?(i?q\d|bf16|f16|f32|mxfp4|gguf).*", "", file)


def _file_name(name: str) -> str:
    return PurePosixPath(name.rpartition(":")[2]).name.lower()


def _same(head: HeadFiles) -> HeadFiles:
    return head


def _lacking(target: Checkpoint) -> HeadFiles:
    raise ModelError(f"{target.name} lacks the MTP head that its family is published with.")
