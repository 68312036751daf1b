"""Presents a sweep as text, tables, figures, a notebook's output or a page."""
