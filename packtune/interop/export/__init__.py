"""`packtune export`: exporting.py picks the run, and each other module makes some of its files."""
