import torch
import torch._dynamo

from workflows.training import roles


def test_an_older_torch_gets_its_recompile_limit_only_during_a_call(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.0"))
    monkeypatch.setattr(torch, "compile", lambda forward: forward)
    before = torch._dynamo.config.recompile_limit
    limit_during_call = roles.compiled(lambda: torch._dynamo.config.recompile_limit)()
    assert limit_during_call == roles.COMPILED_VARIANTS
    assert torch._dynamo.config.recompile_limit == before != limit_during_call
