"""What tile operations expand to, written in the language."""
