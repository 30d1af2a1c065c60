"""Which models a server offers, and which of them a request's name means."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from forecheck.server.errors import ApiError
from forecheck.server.state.served_model import ServedModel

_MAX_NAMES_SHOWN = 20


class Catalog(ABC):
    """Any thread may use a catalog. `known` and `find_quickly` never take long."""

    lone: ServedModel | None = None  # the model that answers to any name, if there is one

    @property
    @abstractmethod
    def known(self) -> Sequence[ServedModel]:
        """The models as last seen."""

    @abstractmethod
    def listed(self) -> Sequence[ServedModel]:
        """The models as they are now."""

    def describe_next(self) -> bool:
        """Does a step of the work that `listed` would have to do. False once there is none left."""
        return False

    @abstractmethod
    def find(self, name: object) -> ServedModel:
        """The model that a request's `model` field means. Raises ApiError if there is none."""

    @abstractmethod
    def find_quickly(self, name: object) -> ServedModel | None:
        """As `find`, or None if that takes a search."""


class NamedCatalog(Catalog):
    """The models that the server was started with. A request that names none gets the first."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = models
        self.lone = models[0] if len(models) == 1 else None

    @property
    def known(self) -> Sequence[ServedModel]:
        return self._models

    def listed(self) -> Sequence[ServedModel]:
        return self._models

    def find(self, name: object) -> ServedModel:
        if served := self.find_quickly(name):
            return served
        raise not_found_error(name, [each.name for each in self._models])

    def find_quickly(self, name: object) -> ServedModel | None:
        if self.lone or name in (None, ""):
            return self._models[0]
        return next((each for each in self._models if each.has_name(name)), None)


def not_found_error(name: object, names: Sequence[str], advice: str = "") -> ApiError:
    """Clients of Ollama look for the words "not found"."""
    message = f"The model {name!r:.100} was not found.{advice} {what_is_served(names)}"
    return ApiError(message, "model", status=404, code="model_not_found")


def what_is_served(names: Iterable[str]) -> str:
    if not (quoted := list(map(repr, names))):
        return "This server has no models yet. `forecheck pull` fetches one."
    more = f", and {len(quoted) - _MAX_NAMES_SHOWN} more" * (len(quoted) > _MAX_NAMES_SHOWN)
    return f"This server has {', '.join(quoted[:_MAX_NAMES_SHOWN])}{more}."
