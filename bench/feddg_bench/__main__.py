from feddg_bench.cli.main import main

main()
