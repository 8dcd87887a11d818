from ropeway.cli.main import main

main(prog_name="ropeway")
