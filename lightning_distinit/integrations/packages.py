"""Lightning's three packages, which share their names but no classes. The mixins look theirs up here."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from lightning_distinit.compat import lightning_setup


@dataclass(frozen=True)
class LightningPackage:
    """Where one package's classes are, and ours for it."""

    name: str
    fabric: str
    """The package that holds its plugins."""
    public: str
    """The module from which users import our classes."""
    home: str = "lightning_distinit.integrations.lightning"
    """The module that defines them."""

    def load(self, module: str, name: str) -> Any:
        return getattr(import_module(f"{self.name}.{module}"), name)

    def environment(self, name: str) -> Any:
        return getattr(import_module(f"{self.fabric}.plugins.environments"), name)

    def plugin(self, name: str) -> Any:
        return getattr(import_module(f"{self.fabric}.plugins"), name)

    def ours(self, name: str) -> Any:
        return getattr(import_module(self.home), name)


TRAINER = LightningPackage("lightning.pytorch", "lightning.fabric", "lightning_distinit")
FABRIC = LightningPackage("lightning.fabric", "lightning.fabric", "lightning_distinit.fabric")
_STANDALONE = "lightning_distinit.pytorch_lightning"
PYTORCH_LIGHTNING = LightningPackage("pytorch_lightning", "lightning_fabric", _STANDALONE, _STANDALONE)
_PACKAGES = (TRAINER, FABRIC, PYTORCH_LIGHTNING)


def package_of(kind: type) -> LightningPackage:
    """The package of a class that derives from one of Lightning's."""
    for base in kind.__mro__:
        for package in _PACKAGES:
            if base.__module__.startswith(f"{package.name}."):
                return package
        if base.__module__.startswith(f"{PYTORCH_LIGHTNING.fabric}."):
            return PYTORCH_LIGHTNING
    raise TypeError(f"{kind.__name__} must derive from a strategy of lightning or pytorch_lightning.")


def check_bases(kind: type, mixin: type, *, is_for_fabric: bool) -> None:
    """Refuse a strategy class in which ``mixin`` would have no effect."""
    package = package_of(kind)
    if (package == FABRIC) != is_for_fabric:
        raise TypeError(
            f"{kind.__name__} derives from a strategy of {package.name}. Use `from {package.public} import"
            " AffinityMixin`."
        )
    if not issubclass(kind, package.load("strategies", "ParallelStrategy")):
        raise TypeError(
            f"{kind.__name__} must derive from a strategy for several ranks, such as DDPStrategy."
        )
    if any(
        base.__module__.startswith(f"{package.name}.") for base in kind.__mro__[: kind.__mro__.index(mixin)]
    ):
        raise TypeError(f"AffinityMixin must come first among the bases of {kind.__name__}.")


def refuse_other_package(ours: object, *, is_plugin: bool) -> None:
    """Name the right import. Call it from ``__repr__``, which Lightning calls as it rejects an argument."""
    if (construction := lightning_setup.construction()) is None:
        return
    kind = type(ours)
    own = package_of(kind)
    wanted = next((package for package in _PACKAGES if package.name == construction.package), None)
    if wanted == own or (is_plugin and wanted and wanted.fabric == own.fabric):
        return
    name = next(base.__name__ for base in kind.__mro__ if base.__module__.startswith("lightning_distinit."))
    if wanted is None:
        fix = f"Use lightning.fabric, and `from {FABRIC.public} import {name}`."
    else:
        fix = f"Use `from {wanted.public} import {name}`."
    made_for = own.fabric if is_plugin else own.name
    raise ValueError(
        f"This {kind.__name__} is made for {made_for}, but {construction.package} was given it. {fix}"
    )
