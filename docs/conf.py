"""Sphinx's settings. `make docs` builds the site in build/site."""

import re
from typing import Any

import ebmppl

project, release = "ebmppl", ebmppl.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 3
default_role = "code"
add_module_names = False
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_default_options = {"members": True, "imported-members": True}
napoleon_use_ivar = True


def escape_equations(app: Any, what: str, name: str, obj: Any, options: Any, lines: list) -> None:
    """The docstrings are plain text, in which bars, stars and last underscores are no markup."""
    pattern = re.compile(r"(`[^`]*`|^\s*\w+:)|([|*]|_\b)")
    lines[:] = [pattern.sub(lambda found: found[1] or "\\" + found[2], line) for line in lines]


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", escape_equations, priority=400)  # before napoleon
