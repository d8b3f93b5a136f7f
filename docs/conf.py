"""Builds the manual as a site: sphinx-build docs build/site"""

project = html_title = "calkit"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4
default_role = "code"  # docstrings mark code as Markdown does
autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
