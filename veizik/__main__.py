from veizik.cli.main import main

main()
