from lightning_gpuprof.cli import main

raise SystemExit(main())
