"""Shape rules: the sizes of an ATen op's results, for operands whose sizes vary."""
