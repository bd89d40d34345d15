"""The inside of a trial: what runs in the script's own processes under ``tune`` and ``compare --methods``.

Our ``sitecustomize`` calls `attachment.attach`. `script_watch` then notes which lines make the script's loaders,
optimizers and Trainer. `changes` proposes and applies the speed-ups, and `method` applies a fine-tuning method.
`measuring` follows the steps and sends the result to the launcher, whose side is the package `tuning`.
"""
