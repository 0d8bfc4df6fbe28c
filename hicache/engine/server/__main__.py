from hicache.engine.server.cli import main

main()
