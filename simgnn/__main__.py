from simgnn.cli import main

main()
