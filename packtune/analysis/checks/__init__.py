"""The checks that a sweep passes or fails: targets, reruns, completeness and code."""
