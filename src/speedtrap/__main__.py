from speedtrap.cli import main

main(prog_name="speedtrap")
