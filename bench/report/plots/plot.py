"""A rendered figure."""

from dataclasses import dataclass


@dataclass
class Plot:
    name: str
    caption: str
    png: bytes

    @property
    def file(self) -> str:
        return f"{self.name}.png"
