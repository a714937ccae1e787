"""What eagertrace relies on each name of `torch_fakes` to do. A new release may change any."""

import pytest
import torch

from eagertrace.ops.private import torch_fakes, torch_modes


def test_fake_tensors_carry_symbols_and_real_ones_can_be_had_meanwhile():
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shapes = ShapeEnv(allow_dynamic_output_shape_ops=False)
    symbol = sympy.Symbol("n", integer=True, positive=True)
    with torch_fakes.fake_mode(shapes), torch_fakes.python_dispatcher():
        x = torch.empty(torch_fakes.symbolic_size(shapes, symbol, 5), 2)
        assert torch_fakes.is_fake(x) and (x @ x.T).shape[1].node.expr == symbol
        with torch_modes.without_modes(), torch_fakes.without_python_dispatcher():
            assert torch.ones(2).sum().item() == 2
        with pytest.raises(RuntimeError) as caught:
            x.nonzero()
    assert torch_fakes.needs_data(caught.value)
