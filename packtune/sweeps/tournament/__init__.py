"""The tournament that ranks a self-play sweep: who meets whom, and having trials play it."""
