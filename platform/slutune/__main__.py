from slutune.cli import main

main()
