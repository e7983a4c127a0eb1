from raytrain.cli.main import main

main()
