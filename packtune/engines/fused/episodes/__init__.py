"""What a stack learns from finished episodes: totals, recent returns and evaluations."""
