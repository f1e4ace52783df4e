"""3 x 3 convolutions with fewer multiplications."""
