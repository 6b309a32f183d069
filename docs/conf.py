"""Sphinx's settings for the site. Build it with `.ci/docs`."""

import logging

from sphinx.addnodes import pending_xref

project = html_title = "pg_plugins"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
html_theme = "furo"
html_show_copyright = html_copy_source = False
myst_heading_anchors = 3
default_role = "py:obj"

autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

# The theme's highlighter turns on INFO for every logger, and Alembic chatters when imported.
logging.getLogger("alembic").setLevel(logging.WARNING)


def unlink_folders(app, doctree):
    """A linked file becomes a download. A folder cannot, so only its link's text is kept."""
    for link in list(doctree.findall(pending_xref)):
        if link["reftarget"].startswith("../") and (app.srcdir / link["reftarget"]).is_dir():
            link.replace_self(link.children)


def setup(app):
    app.connect("doctree-read", unlink_folders)
