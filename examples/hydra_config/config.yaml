model:
  width: 512

trainer:
  max_epochs: 1
  devices: 1
  enable_checkpointing: false

gpuprof:
  _target_: lightning_gpuprof.GPUProfiler
  enabled: true
  steps: 10-12
