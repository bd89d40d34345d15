"""Recording one selected step. The way in is `recorder.StepRecorder`, which uses the other files.

- ``model_map`` names the model's layers, and finds their weights and their optimizers.
- ``ranges`` opens a named range for each layer and phase, for the timer and for NVTX.
- ``inputs`` notes the shapes and the tokens that the step and its layers are given.
- ``backward`` follows each run of autograd, and ``autograd_graph`` reads from its graph what was saved.
- ``compiled_graphs`` stands in for the layers' hooks inside ``torch.compile``, with a range around each launch.
"""
