from packtune.cli.main import main

main()
