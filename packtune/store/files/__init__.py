"""How any file of a sweep folder is named, written, checked, locked and signed."""
