"""The `script` engine: any command that prints or logs its score."""
