"""The study directory: its file format, its fingerprints and the reuse of saved runs."""
