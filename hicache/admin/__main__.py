from hicache.admin.cli import main

main()
