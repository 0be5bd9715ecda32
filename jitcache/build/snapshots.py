"""Reads each kernel's files once for all of its variants."""

from ..compiler.sources import Sources
from ..variant import Template


class Snapshots(dict[Template, Sources | None]):
    """Gives None for a kernel whose source is not there."""

    def __missing__(self, template: Template) -> Sources | None:
        return self.setdefault(template, Sources.if_there(template))
