"""A daemon on the simulated card of tests/double, which card.h describes."""

from typing import Any, NamedTuple

from .build import DEFAULT_VARIANT, build_path
from .daemon import Daemon

CARD = "card0"


class Call(NamedTuple):
    name: str
    thread: str  # "loop" or "worker"
    details: tuple[int, ...]  # of reg_mr: the daemon's address, the length, the iova, the access


class CardDaemon(Daemon):
    """Has CARD beside soft0. A call's name is its verb without "ibv_"."""

    def __init__(self, config: str = "", *, driver: str = "mlx5_core",
                 variant: str = DEFAULT_VARIANT, **options: Any) -> None:
        options.setdefault("executable", build_path("tests/double/verbsd-double", variant))
        super().__init__(config, variant=variant, **options)
        self.card = self.folder / "card"
        self.card.mkdir()
        (self.card / "calls").touch()
        self._options["env"] |= {"VERBS_DOUBLE": str(self.card), "VERBS_DOUBLE_DRIVER": driver}

    def slow(self, call: str, milliseconds: int) -> None:
        (self.card / f"slow-{call}").write_text(str(milliseconds))

    def fail(self, call: str, code: int) -> None:
        """Until it is told 0."""
        (self.card / f"fail-{call}").write_text(str(code))

    def calls(self, name: str | None = None) -> list[Call]:
        """Those that have begun."""
        lines = map(str.split, (self.card / "calls").read_text().splitlines())
        return [Call(called, thread, tuple(map(int, details)))
                for called, thread, *details in lines if name in (None, called)]
