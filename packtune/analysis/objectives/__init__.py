"""What configs are ranked, pruned and searched by. Each objective is a file and a registry line."""
