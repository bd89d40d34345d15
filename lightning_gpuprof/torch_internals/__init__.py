"""Every private torch API that we use, and the patches that watch a training loop.

Two files set the rules for the others: ``features`` declares each private name, so that a torch which lacks it only
turns one feature off, and ``patches`` installs and removes whatever we put into code that is not ours.

- Seeing the loop: ``loaders``, ``module_calls``, ``autograd`` and ``optimizer_calls``.
- Reading a model: ``module_parts`` and ``tensors``.
- torch's profiler: ``kineto`` runs a session. ``other_profilers`` knows of the user's own, ``distributed`` keeps gloo's
  threads out of one, and ``native_log`` catches what it prints.
- The GPU: ``cuda``, ``cuda_graphs``, and ``sync_calls`` for the calls that wait for it.
- torch.compile: ``dynamo`` keeps it off our functions, ``compiled_code`` hides our hooks from it, and ``inductor/``
  maps its kernels to layers.
- Other libraries: ``trainers`` and ``deepspeed``.
- Estimates and plans: ``fake/`` runs a step on fake tensors, and ``dry_run`` sets a script up without a GPU.

``imports``, ``patches`` and ``launchers`` run as Python starts, so they and this file must not import torch.
"""
