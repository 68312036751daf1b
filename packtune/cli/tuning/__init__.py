"""`packtune tune`: from an env and a time to a confirmed winner, with no spec."""
