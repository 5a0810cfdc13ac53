from mtplx.cli import main

main(prog_name="mtplx")
