"""The inside of ``plan -- COMMAND``: runs an unedited script on the CPU to its first batch, and plans it there.

Our ``sitecustomize`` calls `attachment.attach` as each Python starts. `on_cpu` makes torch show the planned GPU but
compute on the CPU. `lightning` and `huggingface` take their Trainer as far as its first batch, which `batches` can
resize. `workload` then hands the model, the step and the optimizer to the planner, and `ending` sends the answer.
"""
