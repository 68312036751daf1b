"""`packtune import`: turns the sweep files of other tools into specs."""
