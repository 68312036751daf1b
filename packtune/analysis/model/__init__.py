"""A model of results over the search space, which pools the runs of configs that lie close."""
