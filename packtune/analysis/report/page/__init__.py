"""The report as HTML, for a browser or a notebook, with its templates, style and script."""
