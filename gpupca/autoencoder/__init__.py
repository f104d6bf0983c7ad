"""The linear autoencoder: gradient descent in float64, with no eigensolver."""
