"""The engines of a trainer that the user brings: a script, or a function that reports."""
