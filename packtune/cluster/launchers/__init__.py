"""Where the driver runs, and how Ray comes up for it."""
