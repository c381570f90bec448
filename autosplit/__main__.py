from autosplit.cli import main

main()
