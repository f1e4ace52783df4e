"""Changes the basis of activations so that they round well, as SmoothQuant and QuaRot do."""
