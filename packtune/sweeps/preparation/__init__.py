"""All that is checked and chosen before Ray starts."""
