"""A Griffe extension for the manual's site, which shows the docstrings' ``>>>`` examples as code.

Markdown would otherwise read them as nested quotations.
"""

import re
from typing import Any

import griffe

EXAMPLE = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **details: Any) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub("```pycon\n\\g<0>\n```", obj.docstring.value)
