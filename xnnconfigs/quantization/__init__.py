"""`quantize=`: decides what each layer gets, and rounds its weight. It changes no graph."""
