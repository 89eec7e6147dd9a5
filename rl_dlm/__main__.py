from rl_dlm.cli.main import main

main()
