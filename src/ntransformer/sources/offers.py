"""The quantizations that a repository on the hub offers, as far as their names tell."""

import contextlib
import logging
import re
from collections import Counter
from dataclasses import dataclass

from ntransformer.errors import ModelError
from ntransformer.sources import catalog, hub_names, resolve, store
from ntransformer.sources.hub import Revision
from ntransformer.sources.outlines import Outlines

CONVERSIONS = ("Q4_0", "Q5_0", "Q8_0", "BF16")
"""What is compared of a repository that holds only safetensors."""

MOST_OFFERS = 100

_PIECE = re.compile(r"(.+\.gguf)(\.part\d+of\d+|-split-\w+)")

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Offer:
    name: str
    """As -m takes it."""
    download_bytes: int
    """0 if it is on the disk."""
    nbytes: int | None
    """Of its files, or None if they are yet to be converted."""
    fault: str | None = None

    @property
    def quant(self) -> str:
        return self.name.split(":", 2)[2]


@dataclass(frozen=True, slots=True)
class Offered:
    repo: str
    offers: list[Offer]
    default: str | None
    """The name of the one that the repository's name alone loads."""
    side_files: list[str]


def offered(repo: str, outlines: Outlines) -> Offered:
    """Fetches their headers too. If the hub fails, what is on the disk has to do."""
    try:
        revision = outlines.revision(repo)
    except ModelError as error:
        return _fetched_before(repo, error)
    sides = hub_names.side_files(revision.files)
    if not (models := hub_names.models_in(revision.files)):
        if pieces := _in_pieces(revision):
            return Offered(repo, pieces, None, sides)
        # This refuses one that has only side files.
        hub_names.choose_files(repo, "", revision.files)
        return _conversions(revision, outlines)
    if len(models) > MOST_OFFERS:
        raise ModelError(
            f"{repo} has {len(models)} models, and at most {MOST_OFFERS} are compared. "
            f"Name one, as in hf:{repo}:FILE."
        )
    offers = {files[0]: _published(revision, files, outlines) for files in models.values()}
    wanted = [
        name
        for files in models.values()
        if offers[files[0]].download_bytes and not offers[files[0]].fault
        for name in files
    ]
    outlines.fetch_headers(revision, wanted)
    names = {file: offer.name for file, offer in offers.items()}
    default = names.get(_default_file(repo, list(revision.files)))
    return Offered(repo, [*offers.values(), *_in_pieces(revision)], default, sides)


def _default_file(repo: str, files: list[str]) -> str:
    models = store.models_folder()
    if remembered := resolve.on_disk(repo, "", models):
        return str(remembered.relative_to(store.repository_folder(repo, models)))
    with contextlib.suppress(ModelError):
        return hub_names.choose_files(repo, "", files)[0]
    return ""


def _published(revision: Revision, files: list[str], outlines: Outlines) -> Offer:
    repo, nbytes = revision.repo, sum(revision.file(name).size for name in files)
    if (name := hub_names.name_of(repo, files[0], revision.files)) is None:
        fault = "No hf: name picks it out. Download it yourself, and pass its path."
        return Offer(f"{hub_names.PREFIX}{repo}:{files[0]}", nbytes, nbytes, fault)
    try:
        hub_names.check_shards(repo, files)
        return Offer(name, 0 if outlines.is_on_disk(name) else nbytes, nbytes)
    except ModelError as error:
        return Offer(name, nbytes, nbytes, str(error))


def _in_pieces(revision: Revision) -> list[Offer]:
    sizes = Counter[str]()
    for name in revision.files:
        if piece := _PIECE.fullmatch(name):
            sizes[piece[1]] += revision.file(name).size
    fault = "It is cut into pieces. Download them yourself, join them with cat, and pass the path."
    return [
        Offer(f"{hub_names.PREFIX}{revision.repo}:{name}", nbytes, nbytes, fault)
        for name, nbytes in sizes.items()
        if name not in revision.files
    ]


def _conversions(revision: Revision, outlines: Outlines) -> Offered:
    repo = revision.repo
    weights = (name for name in revision.files if re.fullmatch(r"model[^/]*\.safetensors", name))
    if not (nbytes := sum(revision.file(name).size for name in weights)):
        raise ModelError(f"{repo} holds no model as GGUF or safetensors. Choose another.")
    names = {type: f"{hub_names.PREFIX}{repo}:{type}" for type in CONVERSIONS}
    offers = [Offer(n, 0 if outlines.is_on_disk(n) else nbytes, None) for n in names.values()]
    return Offered(repo, offers, names["Q8_0"], [])


def _fetched_before(repo: str, error: ModelError) -> Offered:
    plain, here = f"{hub_names.PREFIX}{repo}".lower(), catalog.everywhere(None)
    offers = {
        each.path: Offer(each.name, 0, each.nbytes)
        for each in here
        if each.name.lower().startswith(f"{plain}:")
        and not (each.fault or hub_names.is_passed_over(each.path.name, ""))
    }
    if not offers:
        if not any(each.name.lower() == plain for each in here):
            raise error
        # A checkpoint in the hub's own cache. Opening it gives the warning.
        name = f"{hub_names.PREFIX}{repo}:Q8_0"
        return Offered(repo, [Offer(name, 0, None)], name, [])
    _log.warning("%s Comparing only what was fetched before.", error)
    file = _default_file(repo, [path.name for path in offers]).rpartition("/")[2]
    default = next((offer.name for path, offer in offers.items() if path.name == file), None)
    return Offered(repo, list(offers.values()), default, [])
