trainer:
  callbacks+: # the + adds to your other callbacks; without it, this list replaces them
    - class_path: lightning_gpuprof.GPUProfiler
      init_args:
        enabled: true
        steps: 10-12
