"""The HTML report and its assets."""
