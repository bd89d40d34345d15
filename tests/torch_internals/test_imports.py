"""Acting once a module has been imported."""

import importlib
import sys
from pathlib import Path

from lightning_gpuprof.torch_internals.imports import when_imported


def test_a_library_that_is_importing_torch_is_patched_once_it_is_whole(monkeypatch):
    Path("some_library.py").write_text("import some_torch\nclass Trainer: pass")
    Path("some_torch.py").write_text("")
    monkeypatch.syspath_prepend(".")
    seen = []
    when_imported("some_library", lambda: None)
    when_imported("some_torch", lambda: when_imported("some_library", lambda: seen.append(patched().Trainer)))

    def patched():
        return sys.modules["some_library"]

    library = importlib.import_module("some_library")
    del sys.modules["some_library"], sys.modules["some_torch"]
    assert seen == [library.Trainer]
