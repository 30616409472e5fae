"""Fast kernels written in the language. Arrays go in and an array comes out, on a GPU or on the simulator."""
