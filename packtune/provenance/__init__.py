"""What a result was made with: package versions, hardware, and the user's code."""
