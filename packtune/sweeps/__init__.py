"""The driver: it checks a spec, asks its search for runs, and schedules those that are missing."""
