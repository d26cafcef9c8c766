import torch

from otaflsim.core.keys import Key


def test_numpy_tells_apart_the_seeds_that_torch_confuses():
    keys = [Key(0).child("noise", round) for round in (18832, 77656)]
    assert (keys[0].integer() - keys[1].integer()) % 2**32 == 0
    assert torch.equal(*(torch.rand(4, generator=key.torch()) for key in keys))
    assert keys[0].numpy().random() != keys[1].numpy().random()
