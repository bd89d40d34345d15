"""From a trace to steps: each kernel and operator goes to one phase and layer."""
