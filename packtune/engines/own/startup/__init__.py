"""A folder for the import path of a trainer. Python runs its sitecustomize at each start."""
