from packtune.sweeps.cli import main

main()
