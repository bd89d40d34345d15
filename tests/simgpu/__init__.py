"""A simulated GPU under real CUDA torch. README.md says what it shows, and how to write a test on it."""
