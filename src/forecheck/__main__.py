from forecheck.cli.main import main

main()
