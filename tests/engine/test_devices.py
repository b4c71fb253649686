"""Setting a device up, and leaving the process as it was."""

import pytest
import torch

from feddg_bench import InputError
from feddg_bench.engine.devices import configured, repeatable_kernels
from feddg_bench.engine.run import feature_cache
from feddg_bench.hooks.tensors import image_layout
from feddg_bench.models.runner import Runner
from helpers import open_run, train


def test_repeatable_kernels_rule_out_fused_attention_and_are_undone():
    def state():
        cuda = torch.backends.cuda
        fused = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
        return torch.are_deterministic_algorithms_enabled(), any(fused)

    with pytest.raises(KeyboardInterrupt), repeatable_kernels():
        assert state() == (True, False)
        raise KeyboardInterrupt
    assert state() == (False, True)


def test_a_callers_threads_are_put_back():
    with configured(torch.device("cpu"), 2):
        assert torch.get_num_threads() == 2
    assert torch.get_num_threads() == 1


def test_the_compiler_is_told_too_and_warnings_stay_warnings():
    from torch._inductor import config

    with repeatable_kernels():
        assert config.deterministic and torch.is_deterministic_algorithms_warn_only_enabled()
    assert not config.deterministic


def test_fused_attention_is_ruled_out_only_where_gradients_flow(tiny):
    class Backbone(torch.nn.Module):
        def forward_features(self, images):
            return torch.tensor(torch.backends.cuda.flash_sdp_enabled())

    with repeatable_kernels():
        assert not Runner()(Backbone(), torch.ones(1))
        with torch.no_grad():
            assert Runner()(Backbone(), torch.ones(1))

        cache, seen = feature_cache(open_run("fedavg", tiny, {"train": "head"}).job, torch.device("cpu")), []
        cache._backbone[1].layer1.register_forward_hook(
            lambda *_: seen.append(torch.backends.cuda.flash_sdp_enabled())
        )
        cache.seconds_per_image()
        assert seen == [True, True]


def test_mps_alone_does_without_channels_last():
    assert [image_layout(kind) == torch.channels_last for kind in ("cpu", "cuda", "mps")] == [
        True,
        True,
        False,
    ]


def test_too_many_threads_are_refused(tiny):
    with pytest.raises(InputError, match="limit of 1,024"):
        train("fedavg", tiny, threads=10**6)
