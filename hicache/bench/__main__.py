from hicache.bench.cli import main

main()
