# Any of GPUProfiler's options.
enabled: true
steps: 10-12
name: classifier
