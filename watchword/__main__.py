from watchword.cli.main import main

main(prog_name="watchword")
