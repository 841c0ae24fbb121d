"""Presents results as tables, text summaries, figures and files."""
