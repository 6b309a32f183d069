"""The maths, as pure functions of plain tensors."""
